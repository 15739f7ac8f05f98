"""Parses what a caller asked for into arrays, padded to shapes that similar calls share."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._engine.stop_sequences import parse_stop_sequences
from specjax._grammar.automaton import Automaton
from specjax._grammar.constraint import bind
from specjax._grammar.matcher import Grammar
from specjax._protocols import Target
from specjax._round.rules import Rule
from specjax._sampling.noise import parse_noise
from specjax._sampling.options import Sampling
from specjax._state.requests import Requests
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

_SMALLEST_BUCKET = 128
_LARGEST_RESULT = 1 << 28


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A prompt and its options, which mean what they do in `generate` with this prompt alone.

    Nothing is checked until it is admitted.

    Attributes:
        prompt: token ids.
        max_new_tokens: its budget.
        id: anything, to know its `Completion` by. By default its place among the requests, from 0.
        prompt_length: for a right-padded prompt.
        eos_token_ids: by default the target's.
        stop_sequences: lists of ids.
        sampling: with a scalar for each option. By default greedy.
        key: a JAX key, which sampling needs.
        constraint: from `specjax.constraints`.
        rule: for a rule with values of its own, such as a reference. The kind is the batch's.
        until: in `generate_many`, it is called on the host with each new token in turn. The token
            for which it returns true is the last, and the status is `STOP`.
    """

    prompt: Any
    max_new_tokens: Any
    _: dataclasses.KW_ONLY
    id: Any = None
    prompt_length: Any = None
    eos_token_ids: Any = None
    stop_sequences: Any = None
    sampling: Sampling | None = None
    key: Any = None
    constraint: Automaton | Grammar | None = None
    rule: Rule | None = None
    until: Callable[[int], object] | None = None


def parse_requests(
    target: Target, vocab_size: int, request: Request, *, batched: bool
) -> tuple[Any, Requests]:
    """Checked prompts [B, P] and options, on the host where they are concrete.

    If `batched`, `request` holds the arguments of `init`, which describe a whole batch. Otherwise B
    is 1. Its rule is left for the caller to validate, which needs the tree's depth.
    """
    name = "prompts" if batched else "prompt"
    prompts, lengths = parse_prompts(name, request.prompt, request.prompt_length, vocab_size)
    batch, stops, constraint = len(prompts), request.stop_sequences, request.constraint
    budgets = _parse_budgets(request.max_new_tokens, batch)
    eos = parse_eos(request.eos_token_ids, target, vocab_size)
    stops = None if stops is None else parse_stop_sequences(stops, batch, vocab_size)
    noise = parse_noise(request.sampling, request.key, batch, vocab_size)
    if constraint is not None:
        each: Any = constraint if batched else [constraint]
        constraint = bind(each, batch, vocab_size, eos, (prompts, lengths))  # type: ignore[assignment]
    return prompts, Requests(lengths, budgets, eos, stops, noise, constraint, request.rule)  # type: ignore[arg-type]


def parse_prompts(name: str, prompts: Any, lengths: Any, vocab_size: int) -> tuple[Any, Any]:
    """int32 [B, P] and [B]. The `name` says whether there is a batch axis: "prompt" has none."""
    batched, arguments = name == "prompts", Arguments()
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        lists = "lists" if batched else "a list"
        raise TypeError(f"{name} must be {lists} of token ids, got {type(prompts).__name__}")
    if batched and lengths is None and not isinstance(prompts, jax.Array | np.ndarray):
        rows = [integers(Arguments(), f"prompts[{i}]", row, "P") for i, row in enumerate(prompts)]
        lengths = [len(row) for row in rows]
        prompts = [pad_to(row, max(lengths)) for row in rows] or np.zeros((0, 0), np.int32)
    prompts = integers(arguments, name, prompts, "B P" if batched else "P")
    if batched and len(prompts) == 0:
        raise ValueError("prompts must hold at least one prompt, got none")
    width, lengths_name = prompts.shape[-1], "prompt_lengths" if batched else "prompt_length"
    lengths = np.full(prompts.shape[:-1], width) if lengths is None else lengths
    lengths = integers(arguments, lengths_name, lengths, "B" if batched else "")
    if width == 0 or (not is_traced(lengths) and (lengths == 0).any()):
        which = f"prompts[{0 if width == 0 else np.argmax(lengths == 0)}]" if batched else name
        raise ValueError(f"{which} is empty; a prompt needs at least one token")
    check_range(lengths_name, lengths, 1, width)
    if not is_traced((prompts, lengths)):
        used = np.where(np.arange(width) < lengths[..., None], prompts, 0)
        check_range(name, used, 0, vocab_size - 1, "an id in the vocabulary, ")
    return prompts.reshape(-1, width), lengths.reshape(-1)


def _parse_budgets(max_new_tokens: Any, batch: int) -> Any:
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


def choose_capacity(capacity: Any, width: int, requests: Requests, context: int) -> int:
    """The caller's capacity or a bucket that is enough; never more than the model's context."""
    lengths, budgets = requests.prompt_lengths, requests.budgets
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
