"""Parses stop sequences of tokens into one padded table."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from specjax._util.checks import Arguments, check_range, integers, is_traced, numpy_for
from specjax._util.padding import bucket, pad_to


def parse_stop_sequences(stops: Any, batch: int, vocab_size: int) -> Any:
    """int32 [B, S, L], padded with -1 to shapes that similar calls share."""
    if isinstance(stops, str) or not isinstance(stops, Iterable):
        raise TypeError(f"stop_sequences must be lists of token ids, got {type(stops).__name__}")
    if isinstance(stops, jax.Array | np.ndarray) and stops.ndim == 3:
        table = stops
    else:
        stops = list(stops)
        for_each = any(isinstance(item, Iterable) and any(map(np.ndim, item)) for item in stops)
        groups = {f"[{i}]": group for i, group in enumerate(stops)} if for_each else {"": stops}
        table = _table(groups, vocab_size, padding=for_each)
        table = table if for_each else table.repeat(batch, 0)
    table = integers(Arguments(B=batch), "stop_sequences", table, "B S L")
    check_range("stop_sequences", table, -1, vocab_size - 1, "-1 or an id, so ")
    if not is_traced(table) and _has_gap(table).any():
        raise ValueError("stop_sequences must have -1 only after a sequence's last token")
    table = pad_to(table, bucket(table.shape[2], 8)).swapaxes(1, 2)
    return pad_to(table, bucket(table.shape[2], 4)).swapaxes(1, 2)


def out_of_range(stops: jax.Array, vocab_size: int) -> jax.Array:
    """bool [B], for sequences that were traced when they were parsed."""
    return ((stops < -1) | (stops >= vocab_size)).any((1, 2)) | _has_gap(stops)


def _table(groups: dict[str, Any], vocab_size: int, padding: bool) -> Any:
    """[groups, S, L] from lists of sequences, which may already end in -1 if `padding`."""

    def read(name: str, sequence: Any) -> Any:
        ids = integers(Arguments(), name, sequence, "L")
        if len(ids) == 0:
            raise ValueError(f"{name} is empty; a stop sequence needs at least one token")
        check_range(name, ids, -int(padding), vocab_size - 1, "an id in the vocabulary, ")
        return ids

    rows = [
        [read(f"stop_sequences{index}[{i}]", sequence) for i, sequence in enumerate(group)]
        for index, group in groups.items()
    ]
    most, longest = max(1, *map(len, rows)), max([1, *(len(ids) for row in rows for ids in row)])
    unused = np.zeros(0, np.int32)
    padded = [[pad_to(ids, longest) for ids in row + [unused] * (most - len(row))] for row in rows]
    return numpy_for(padded).array(padded, np.int32)


def _has_gap(stops: Any) -> Any:
    return ((stops[..., :-1] < 0) & (stops[..., 1:] >= 0)).any((1, 2))
