"""Stop sequences of tokens, matched on the device."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._protocols import text_at
from specjax._requests import bucket, check_range, integers, numpy_for, padded_to
from specjax.ops._checks import Arguments, is_traced
from specjax.ops._indexing import first_true, take


def read_stops(stops: Any, batch: int, vocab_size: int) -> Any:
    """int32 [B, S, L], padded with -1 to shapes that similar calls share."""
    if isinstance(stops, str) or not isinstance(stops, Iterable):
        raise TypeError(f"stop_sequences must be lists of token ids, got {type(stops).__name__}")
    if not isinstance(stops, jax.Array | np.ndarray):
        stops = list(stops)
    if len(stops) and np.ndim(stops[0]) == 2:
        table = integers(Arguments(B=batch), "stop_sequences", stops, "B S L")
        check_range("stop_sequences", table, -1, vocab_size - 1, "-1 or an id, so ")
        if not is_traced(table) and _has_gap(table).any():
            raise ValueError("stop_sequences must have -1 only after a sequence's last token")
    else:
        rows = [_read_one(f"stop_sequences[{i}]", row, vocab_size) for i, row in enumerate(stops)]
        longest = max(map(len, rows), default=0)
        table = numpy_for(rows).array([padded_to(row, longest) for row in rows], np.int32)
        table = numpy_for(rows).broadcast_to(
            table, (batch, len(rows), longest) if rows else (batch, 0)
        )
        table = table.reshape(batch, len(rows), longest)
    table = padded_to(table, bucket(table.shape[2], 8)).swapaxes(1, 2)
    return padded_to(table, bucket(table.shape[2], 4)).swapaxes(1, 2)


def out_of_range(stops: jax.Array, vocab_size: int) -> jax.Array:
    """bool [B], for sequences that were traced when they were read."""
    return ((stops < -1) | (stops >= vocab_size)).any((1, 2)) | _has_gap(stops)


def first_stop(
    stops: jax.Array, text: jax.Array, first: jax.Array, end: jax.Array, tokens: jax.Array
) -> jax.Array:
    """The first of `tokens` [B, A] to complete a sequence after `text[first:end]`, or -1."""
    longest, count = stops.shape[2], tokens.shape[1]
    back = jnp.arange(longest, dtype=jnp.int32)
    in_output = (end - longest)[:, None] + back[None] >= first[:, None]
    recent = jnp.where(in_output, text_at(text, end - longest, longest), -1)
    recent = jnp.concatenate([recent, tokens], 1)
    # windows[b, j, i] and reverse[b, s, i] are both i tokens back from an end.
    windows = recent[:, longest + np.arange(count)[:, None] - np.arange(longest)]
    reverse = take(
        stops, (stops >= 0).sum(-1, keepdims=True, dtype=jnp.int32) - 1 - back[None, None]
    )
    agree = (windows[:, :, None] == reverse[:, None]) | (reverse[:, None] < 0)
    return first_true((agree.all(-1) & (stops[:, None, :, 0] >= 0)).any(-1))


def _read_one(name: str, sequence: Any, vocab_size: int) -> Any:
    ids = integers(Arguments(), name, sequence, "L")
    if len(ids) == 0:
        raise ValueError(f"{name} is empty; a stop sequence needs at least one token")
    check_range(name, ids, 0, vocab_size - 1, "an id in the vocabulary, ")
    return ids


def _has_gap(stops: Any) -> Any:
    return ((stops[..., :-1] < 0) & (stops[..., 1:] >= 0)).any((1, 2))
