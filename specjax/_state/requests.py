"""Checks what a caller asked for, and pads it to shapes that similar calls share."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._util.checks import (
    INT32,
    MAX_NODES,
    Arguments,
    check_range,
    integers,
    is_traced,
    numpy_for,
    static_int,
)
from specjax._util.padding import bucket, pad_to
from specjax._util.records import on_mesh, record

_SMALLEST_BUCKET = 128
_LARGEST_RESULT = 1 << 28


@record
class Requests:
    """What stays the same while the requests run."""

    prompt_lengths: jax.Array  # int32 [B]
    budgets: jax.Array  # int32 [B]
    # int32 [E], or [B, E] where requests are admitted; padded with -1
    eos_token_ids: jax.Array = on_mesh(shared_at_rank=1)
    stop_sequences: jax.Array | None  # int32 [B, S, L], padded with -1


def parse_prompts(prompts: Any, prompt_lengths: Any, vocab_size: int) -> tuple[Any, Any]:
    """int32 [B, P] and [B], on the host where they are concrete."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be lists of token ids, got {type(prompts).__name__}")
    arguments = Arguments()
    if prompt_lengths is None and not isinstance(prompts, jax.Array | np.ndarray):
        rows = [integers(Arguments(), f"prompts[{i}]", row, "P") for i, row in enumerate(prompts)]
        prompt_lengths = [len(row) for row in rows]
        width = max(prompt_lengths, default=0)
        padded = [pad_to(row, width) for row in rows]
        prompts = padded if rows else np.zeros((0, 0), np.int32)
    prompts = integers(arguments, "prompts", prompts, "B P")
    batch, width = prompts.shape
    if batch == 0:
        raise ValueError("prompts must hold at least one prompt, got none")
    if prompt_lengths is None:
        prompt_lengths = [width] * batch
    lengths = integers(arguments, "prompt_lengths", prompt_lengths, "B")
    if width == 0 or (not is_traced(lengths) and (lengths == 0).any()):
        row = 0 if width == 0 else np.argmax(lengths == 0)
        raise ValueError(f"prompts[{row}] is empty; a prompt needs at least one token")
    check_range("prompt_lengths", lengths, 1, width)
    if not is_traced((prompts, lengths)):
        used = np.where(np.arange(width) < lengths[:, None], prompts, 0)
        check_range("prompts", used, 0, vocab_size - 1, "an id in the vocabulary, ")
    return prompts, lengths


def parse_budgets(max_new_tokens: Any, batch: int) -> Any:
    shape = "B" if isinstance(max_new_tokens, list | tuple) or np.ndim(max_new_tokens) else ""
    budgets = integers(Arguments(B=batch), "max_new_tokens", max_new_tokens, shape)
    check_range("max_new_tokens", budgets, 0, INT32.max)
    if not is_traced(budgets) and batch * int(budgets.max()) > _LARGEST_RESULT:
        raise ValueError(
            f"max_new_tokens is the result's width, and {batch} rows of {budgets.max()} are past "
            f"the limit of {_LARGEST_RESULT:,} tokens; no answer is longer than the model's context"
        )
    return numpy_for(budgets).broadcast_to(budgets, batch)


def parse_eos(eos_token_ids: Any, target: Any, vocab_size: int) -> Any:
    """int32 [E], padded with -1. None means the target's, if it states any."""
    if eos_token_ids is None:
        eos_token_ids = TargetCapabilities(target).eos_token_ids
    if eos_token_ids is None:
        eos_token_ids = ()
    elif isinstance(eos_token_ids, set | frozenset):
        eos_token_ids = sorted(eos_token_ids)
    elif isinstance(eos_token_ids, int | np.integer):
        eos_token_ids = [eos_token_ids]
    ids = integers(Arguments(), "eos_token_ids", eos_token_ids, "E")
    check_range("eos_token_ids", ids, 0, vocab_size - 1, "an id in the vocabulary, ")
    # Padding is -1, so a traced negative id is moved to where it still counts as bad.
    ids = numpy_for(ids).where(ids < 0, vocab_size, ids)
    return pad_to(ids, bucket(len(ids), 4))


def choose_capacity(capacity: Any, width: int, lengths: Any, budgets: Any, context: int) -> int:
    """The caller's capacity or a bucket that is enough; never more than the model's context."""
    traced = is_traced(lengths)
    if capacity is None:
        if is_traced(budgets):
            raise ValueError("a traced max_new_tokens needs capacity=, to fix the cache's size")
        needed = int((budgets.astype(np.int64) + (width if traced else lengths)).max())
        capacity = bucket(needed, _SMALLEST_BUCKET)
    else:
        capacity = static_int("capacity", capacity, 1)
    for name, most in (("the model's context", context), ("the capacity", capacity)):
        if not traced and lengths.max() > most:
            raise ValueError(
                f"prompts[{lengths.argmax()}] has {lengths.max()} tokens, "
                f"more than {name} of {most}"
            )
    capacity = min(capacity, context)
    if len(lengths) * (capacity + MAX_NODES) > INT32.max:
        raise ValueError(
            f"{len(lengths)} requests with a capacity of {capacity} need more slots than int32 can "
            "count; lower max_new_tokens or capacity"
        )
    return capacity
