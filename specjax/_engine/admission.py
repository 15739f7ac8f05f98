"""One request: as a caller states it, and as arrays that fit a row of a state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._grammar.automaton import Automaton
from specjax._grammar.constraint import Constraint, bind
from specjax._grammar.jump_forward import SPARE_NODES
from specjax._protocols import Target
from specjax._round.forcing import ForcedLength
from specjax._round.rules import Rule, parse_rule
from specjax._sampling.noise import Noise, parse_noise
from specjax._sampling.options import Sampling
from specjax._state import requests as _requests
from specjax._state.requests import Requests
from specjax._state.state import State
from specjax._state.stop_sequences import parse_stop_sequences
from specjax._util.checks import MAX_NODES, Arguments, check_range, integers, is_traced, numpy_for
from specjax._util.padding import pad_to
from specjax._util.records import record

_MAX_TABLE_CELLS = 1 << 29  # over all rows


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
    constraint: Automaton | None = None
    rule: Rule | None = None
    until: Callable[[int], object] | None = None


@record
class Options:
    """The fields of a state that requests bring with them, with requests on axis 0 of each leaf."""

    requests: Requests
    noise: Noise
    constraint: Constraint | None
    rule: Rule


@record
class Entry:
    """A checked request, as a batch of one."""

    text: jax.Array  # int32 [1, capacity]
    options: Options


def read_entry(target: Target, state: State, request: Request) -> Entry:
    if not isinstance(request, Request):
        raise TypeError(f"a request must be a specjax.Request, got {type(request).__name__}")
    vocab_size, (rows, capacity) = state.vocab_size, state.text.shape
    prompt, length = _read_prompt(request, vocab_size, capacity)
    eos = _requests.parse_eos(request.eos_token_ids, target, vocab_size)
    stops = () if request.stop_sequences is None else request.stop_sequences
    requests = Requests(
        length[None],
        _requests.parse_budgets(request.max_new_tokens, 1),
        eos[None],
        parse_stop_sequences(stops, 1, vocab_size),
    )
    sampling = Sampling() if request.sampling is None else request.sampling
    noise = _with_bias(parse_noise(sampling, request.key, 1, vocab_size), 1, vocab_size)
    constraint = None
    if request.constraint is not None:
        if isinstance(state.rule, ForcedLength):
            raise ValueError("ForcedLength cannot be combined with a constraint")
        constraint = _own_tables(bind([request.constraint], 1, vocab_size, eos), 1)
        _check_tables(rows, constraint, state.constraint)
    options = Options(requests, noise, constraint, _read_rule(request.rule, state))
    return Entry(pad_to(prompt[None], capacity), options)


def no_requests(rows: int, vocab_size: int) -> tuple[Requests, Noise]:
    """Options for empty rows, in the shapes that most requests fit."""
    zeros = np.zeros(rows, np.int32)
    eos = np.tile(_requests.parse_eos((), None, vocab_size), (rows, 1))
    requests = Requests(zeros, zeros, eos, parse_stop_sequences((), rows, vocab_size))  # type: ignore[arg-type]
    return requests, _with_bias(None, rows, vocab_size)


def matched(state: State, entry: Entry) -> tuple[State, Entry]:
    """Both with the same options in the same shapes. A state only ever gains options and grows."""
    rows, vocab_size, new = len(state.status), state.vocab_size, entry.options
    requests, constraint, grafts = state.requests, state.constraint, state.grafts
    if requests.eos_token_ids.ndim == 1:
        eos = jnp.tile(requests.eos_token_ids, (rows, 1))
        requests = dataclasses.replace(requests, eos_token_ids=eos)
    if requests.stop_sequences is None:
        requests = dataclasses.replace(
            requests, stop_sequences=parse_stop_sequences((), rows, vocab_size)
        )
    if constraint is None and new.constraint is not None:
        constraint = bind([None] * rows, rows, vocab_size, np.zeros(0, np.int32))
        grafts = 1 < state.nodes <= MAX_NODES - SPARE_NODES and not state.rule._by_probability
    if constraint is not None:
        constraint = _own_tables(constraint, rows)
        free = new.constraint or bind([None], 1, vocab_size, np.zeros(0, np.int32))
        new = dataclasses.replace(new, constraint=_own_tables(free, 1))
    old = Options(requests, _with_bias(state.noise, rows, vocab_size), constraint, state.rule)
    old, new = jax.tree.map(_padded, old, new), jax.tree.map(_padded, new, old)
    state = dataclasses.replace(state, **vars(old), grafts=grafts, width=None)
    return state, Entry(entry.text, new)


def _read_prompt(request: Request, vocab_size: int, capacity: int) -> tuple[Any, Any]:
    if isinstance(request.prompt, str):
        raise TypeError("prompt must be a list of token ids, got str")
    prompt = integers(Arguments(), "prompt", request.prompt, "P")
    if len(prompt) == 0:
        raise ValueError("prompt is empty; it needs at least one token")
    length = len(prompt) if request.prompt_length is None else request.prompt_length
    length = integers(Arguments(), "prompt_length", length, "")
    check_range("prompt_length", length, 1, len(prompt))
    if is_traced(length):
        return prompt, jnp.where(length <= len(prompt), length, 0)
    if length > capacity:
        raise ValueError(f"prompt has {length} tokens, more than the capacity of {capacity}")
    check_range("prompt", prompt[:length], 0, vocab_size - 1, "an id in the vocabulary, ")
    return prompt, length


def _read_rule(rule: Any, state: State) -> Rule:
    name = type(state.rule).__name__
    if rule is None:
        if jax.tree.leaves(state.rule):
            raise ValueError(f"the rule {name} has values for each request, so give rule= too")
        return state.rule
    rule = parse_rule(rule)._bind(1, state.max_depth, state.vocab_size)
    wanted: object = jax.tree.structure(state.rule)
    if wanted != jax.tree.structure(rule):
        raise ValueError(f"rule must be the batch's {name} in all but its values, got {rule!r:.80}")
    return rule


def _with_bias(noise: Noise | None, rows: int, vocab_size: int) -> Noise:
    noise = noise or parse_noise(Sampling(), None, rows, vocab_size)
    assert noise is not None
    if noise.sampling.logit_bias is not None:
        return noise
    bias = np.zeros((rows, vocab_size), np.float32)
    return Noise(noise.seeds, dataclasses.replace(noise.sampling, logit_bias=bias))


def _own_tables(constraint: Constraint, rows: int) -> Constraint:
    """With a copy of the tables for each row, so that one row's can be replaced."""
    if constraint.table.ndim == 3:
        return constraint
    table, runs = (
        numpy_for(shared).broadcast_to(shared, (rows, *shared.shape))
        for shared in (constraint.table, constraint.runs)
    )
    return dataclasses.replace(constraint, table=table, runs=runs, forces=False)


def _check_tables(rows: int, *constraints: Constraint | None) -> None:
    states, classes = np.max([c.table.shape[-2:] for c in constraints if c], 0).tolist()
    if rows * states * classes > _MAX_TABLE_CELLS:
        raise ValueError(
            f"with this constraint each of {rows} rows needs {states * classes:,} table entries, "
            f"past the limit of {_MAX_TABLE_CELLS:,} in all; use fewer rows"
        )


def _padded(own: Any, other: Any) -> Any:
    """Large enough for `other` after the first axis. Whatever can differ in size pads with -1."""
    spare = [(0, max(0, b - a)) for a, b in zip(own.shape[1:], other.shape[1:], strict=True)]
    if not any(after for _, after in spare):
        return own
    xp: Any = np if isinstance(own, np.ndarray) else jnp
    return xp.pad(own, [(0, 0), *spare], constant_values=-1)
