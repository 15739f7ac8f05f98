"""Brings a new request and a running state to the same shapes, so that it can take a row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._engine.requests import Request, parse_eos, parse_requests
from specjax._engine.stop_sequences import parse_stop_sequences
from specjax._grammar.constraint import Constraint, bind
from specjax._grammar.jump_forward import SPARE_NODES
from specjax._protocols import Target
from specjax._round.forcing import ForcedLength
from specjax._round.rules import Rule, parse_rule
from specjax._sampling.noise import Noise, parse_noise
from specjax._sampling.options import Sampling
from specjax._state.requests import Requests
from specjax._state.state import State
from specjax._util.checks import MAX_NODES, is_traced, numpy_for
from specjax._util.padding import pad_to
from specjax._util.records import record

_MAX_TABLE_CELLS = 1 << 29  # over all rows


@record
class NewRequest:
    """A parsed request, as a batch of one."""

    text: jax.Array  # int32 [1, capacity]
    requests: Requests

    @property
    def prompt(self) -> Any:
        """Without padding, so only for a request that is not traced."""
        return np.asarray(self.text)[0, : self.requests.prompt_lengths[0]]


def parse_new_request(target: Target, state: State, request: Request) -> NewRequest:
    if not isinstance(request, Request):
        raise TypeError(f"a request must be a specjax.Request, got {type(request).__name__}")
    if request.constraint is not None and isinstance(state.requests.rule, ForcedLength):
        raise ValueError("ForcedLength cannot be combined with a constraint")
    prompts, new = parse_requests(target, state.vocab_size, request, batched=False)
    (rows, capacity), length = state.text.shape, new.prompt_lengths[0]
    if not is_traced(length) and length > capacity:
        raise ValueError(f"prompt has {length} tokens, more than the capacity of {capacity}")
    if new.constraint is not None:
        _check_tables(rows, new.constraint, state.requests.constraint)
    new = dataclasses.replace(new, rule=_parse_rule(request.rule, state))
    return NewRequest(pad_to(prompts, capacity), new)


def no_requests(rows: int, vocab_size: int, rule: Rule) -> Requests:
    """For empty rows, in the shapes that most requests fit."""
    zeros: Any = np.zeros(rows, np.int32)
    requests = Requests(zeros, zeros, parse_eos((), None, vocab_size), None, None, None, rule)
    return _one_per_row(requests, vocab_size, constrained=False)


def match_shapes(state: State, new: NewRequest) -> tuple[State, NewRequest]:
    """Both with the same options in the same shapes. A state only ever gains options and grows."""
    old, jumps_forward = state.requests, state.jumps_forward
    if old.constraint is None and new.requests.constraint is not None:
        jumps_forward = 1 < state.nodes <= MAX_NODES - SPARE_NODES and not old.rule._by_probability
    constrained = old.constraint is not None or new.requests.constraint is not None
    old, own = (_one_per_row(x, state.vocab_size, constrained) for x in (old, new.requests))
    old, own = jax.tree.map(_pad_like, old, own), jax.tree.map(_pad_like, own, old)
    state = dataclasses.replace(state, requests=old, jumps_forward=jumps_forward, width=None)
    return state, NewRequest(new.text, own)


def _one_per_row(requests: Requests, vocab_size: int, constrained: bool) -> Requests:
    """With every option present and none shared, so that one row's can be replaced."""
    rows, eos, stops = len(requests.budgets), requests.eos_token_ids, requests.stop_sequences
    constraint = requests.constraint
    if constrained:
        free = np.zeros(0, np.int32)
        constraint = _own_tables(constraint or bind([None] * rows, rows, vocab_size, free), rows)
    return dataclasses.replace(
        requests,
        eos_token_ids=eos if eos.ndim == 2 else numpy_for(eos).tile(eos, (rows, 1)),
        stop_sequences=parse_stop_sequences((), rows, vocab_size) if stops is None else stops,
        noise=_with_bias(requests.noise, rows, vocab_size),
        constraint=constraint,
    )


def _parse_rule(rule: Any, state: State) -> Rule:
    name = type(state.requests.rule).__name__
    if rule is None:
        if jax.tree.leaves(state.requests.rule):
            raise ValueError(f"the rule {name} has values for each request, so give rule= too")
        return state.requests.rule
    rule = parse_rule(rule)._validate(1, state.max_depth, state.vocab_size)
    wanted: object = jax.tree.structure(state.requests.rule)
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
    if constraint.table.ndim == 3:
        return constraint
    table, limits, runs = (
        numpy_for(shared).broadcast_to(shared, (rows, *shared.shape))
        for shared in (constraint.table, constraint.limits, constraint.runs)
    )
    return dataclasses.replace(constraint, table=table, limits=limits, runs=runs, forces=False)


def _check_tables(rows: int, *constraints: Constraint | None) -> None:
    states, classes = np.max([c.table.shape[-2:] for c in constraints if c], 0).tolist()
    if rows * states * classes > _MAX_TABLE_CELLS:
        raise ValueError(
            f"with this constraint each of {rows} rows needs {states * classes:,} table entries, "
            f"past the limit of {_MAX_TABLE_CELLS:,} in all; use fewer rows"
        )


def _pad_like(own: Any, other: Any) -> Any:
    """Large enough for `other` after the first axis. Whatever can differ in size pads with -1."""
    spare = [(0, max(0, b - a)) for a, b in zip(own.shape[1:], other.shape[1:], strict=True)]
    if not any(after for _, after in spare):
        return own
    xp: Any = np if isinstance(own, np.ndarray) else jnp
    return xp.pad(own, [(0, 0), *spare], constant_values=-1)
