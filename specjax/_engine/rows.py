"""Requests come and go in the rows of a running state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._backends.dispatch import Implementation
from specjax._drafting import reset
from specjax._engine import start
from specjax._engine.admission import Entry, Options, Request, matched, no_requests, read_entry
from specjax._protocols import Drafter, Target
from specjax._round import paging
from specjax._round.append import finish_requests
from specjax._round.prefill import prefill
from specjax._round.rules import Rule, parse_rule
from specjax._sharding.mesh import per_shard
from specjax._state import requests as _requests
from specjax._state.state import State, copy_tree, require_same_drafter
from specjax._state.tree_budget import Cost
from specjax._status import Status
from specjax._util.checks import MAX_NODES, Arguments, check_range, integers, static_int
from specjax._util.indexing import select


def init_rows(
    target: Target,
    drafter: Drafter | None,
    rows: int,
    *,
    capacity: int,
    logprobs: int | None = None,
    processed_logprobs: bool = False,
    rule: Rule | None = None,
    memory: Any = None,
    adaptive: bool = True,
    cost: Cost | None = None,
    implementation: Implementation = None,
) -> State:
    """A state of `rows` rows that are all `EMPTY`, for `admit`. The options are `init`'s."""
    _targets.require_target("target", target)
    rows, vocab_size = static_int("rows", rows, 1), _targets.vocab_size(target)
    capacity, context = static_int("capacity", capacity, 1), _targets.limit(target, "max_context")
    requests, noise = no_requests(rows, vocab_size)
    capacity = _requests.choose_capacity(capacity, 0, requests.prompt_lengths, None, context)
    rule = parse_rule(rule)._bind(1, MAX_NODES, vocab_size)
    state = start.start(
        target,
        drafter,
        vocab_size,
        np.full((rows, capacity), -1, np.int32),
        requests,
        noise,
        rule=jax.tree.map(lambda values: values.repeat(rows, 0), rule),
        logprobs=logprobs,
        processed_logprobs=processed_logprobs,
        memory=memory,
        adaptive=adaptive,
        cost=cost,
        implementation=implementation,
    )
    return dataclasses.replace(state, status=jnp.full_like(state.status, int(Status.EMPTY)))


def admit(
    target: Target,
    drafter: Drafter | None,
    state: State,
    row: Any,
    request: Request,
    *,
    donate: bool = False,
) -> State:
    """Clears a row of whatever it held, runs the request's prompt there and emits its first token.

    It is compiled already, and also works under `jit`, where the row and the request's values may
    be traced. A traced row that is out of range, such as a full pool's -1, admits nothing.

    Args:
        donate: whether to update the state in place, which ends the old one, instead of a copy.
    """
    require_same_drafter(drafter, state)
    rows = len(state.status)
    row = integers(Arguments(), "row", row, "")
    check_range("row", row, 0, rows - 1)
    entry = read_entry(target, state, request)
    if request.until is not None:
        raise ValueError("until is for generate_many; in a loop of your own, call finish")
    state, entry = matched(state if donate else copy_tree(state), entry)
    state = place(target, drafter, state, row == np.arange(rows, dtype=np.int32), entry)
    return prefill(target, drafter, state, None)


def release(
    target: Target, drafter: Drafter | None, state: State, which: Any, *, donate: bool = False
) -> State:
    """Makes the rows among `which`, bool [B], `EMPTY`: their tokens and their pages go.

    Args:
        donate: as in `admit`.
    """
    require_same_drafter(drafter, state)
    which = Arguments(B=len(state.status)).flags("which", which, "B")
    return _release(target, drafter, state if donate else copy_tree(state), which)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard(shared=("entry",))
def place(
    target: Target, drafter: Drafter | None, state: State, which: jax.Array, entry: Entry
) -> State:
    """Puts an entry that was `matched` in a row. `prefill` must follow before the next round."""
    new = entry.options
    text, requests, invalid = start.begun(
        entry.text, new.requests, new.noise, new.rule, state.vocab_size
    )
    state = _release(target, drafter, state, which)
    assert state.noise is not None
    options = jax.tree.map(
        functools.partial(select, which),
        dataclasses.replace(new, requests=requests),
        Options(state.requests, state.noise, state.constraint, state.rule),
    )
    state = dataclasses.replace(
        state,
        **vars(options),
        status=select(which, int(Status.RUNNING), state.status),
        text=select(which, text, state.text),
        lengths=select(which, requests.prompt_lengths, state.lengths),
    )
    return finish_requests(state, {Status.INVALID_INPUT: which & invalid})


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def _release(target: Target, drafter: Drafter | None, state: State, which: jax.Array) -> State:
    """The cache needs no clearing: the row's next block starts at 0."""

    def filled(value: Any, fields: Any) -> Any:
        return jax.tree.map(lambda old: select(which, old.dtype.type(value), old), fields)

    draft = None
    if drafter is not None:
        shape = len(which), state.text.shape[1], state.nodes, state.vocab_size
        setup = start.setup_for(target, *shape, state.rule, state.implementation)
        draft = reset(drafter, state.draft, which, setup)
    counts = "lengths", "committed", "resident", "rounds", "proposed", "accepted_by_depth"
    requests = dataclasses.replace(
        state.requests,
        prompt_lengths=filled(0, state.requests.prompt_lengths),
        budgets=filled(0, state.requests.budgets),
    )
    state = dataclasses.replace(
        state,
        **{name: filled(0, getattr(state, name)) for name in (*counts, "drafted", "logprobs")},
        status=filled(Status.EMPTY, state.status),
        text=filled(-1, state.text),
        own_text=filled(-1, state.own_text),
        requests=requests,
        draft=draft,
    )
    return paging.give_back(target, state)
