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
from specjax._engine.admission import NewRequest, match_shapes, no_requests, parse_new_request
from specjax._engine.prefill_loop import run_prefill
from specjax._engine.prefix_cache import PrefixStore
from specjax._engine.requests import Request, choose_capacity
from specjax._protocols import Drafter, Target
from specjax._round import paging
from specjax._round.rules import Rule, parse_rule
from specjax._round.stopping import finish_requests
from specjax._sharding.mesh import per_shard
from specjax._state.cost import Cost
from specjax._state.requests import Requests
from specjax._state.state import State, require_same_drafter
from specjax._status import Status
from specjax._util.checks import MAX_NODES, Arguments, check_range, integers, static_int
from specjax._util.indexing import select
from specjax._util.records import copy_tree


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
    logits_processor: Any = None,
) -> State:
    """A state of `rows` rows that are all `EMPTY`, for `admit`. The options are `init`'s."""
    return empty_rows(
        target,
        drafter,
        rows,
        capacity,
        rule,
        store=None,
        logprobs=logprobs,
        processed_logprobs=processed_logprobs,
        memory=memory,
        adaptive=adaptive,
        cost=cost,
        implementation=implementation,
        logits_processor=logits_processor,
    )


def empty_rows(
    target: Target,
    drafter: Drafter | None,
    rows: int,
    capacity: int,
    rule: Rule | None = None,
    *,
    store: PrefixStore | None,
    **options: Any,
) -> State:
    """`init_rows`, with or without prefix caching."""
    _targets.require_target("target", target)
    rows, vocab_size = static_int("rows", rows, 1), _targets.vocab_size(target)
    capacity, context = static_int("capacity", capacity, 1), _targets.limit(target, "max_context")
    rule = parse_rule(rule)._validate(1, MAX_NODES, vocab_size)
    requests = no_requests(rows, vocab_size, jax.tree.map(lambda x: x.repeat(rows, 0), rule))
    text = np.full((rows, choose_capacity(capacity, 0, requests, context)), -1, np.int32)
    state = start.start(
        target, drafter, vocab_size, text, requests, refilled=True, store=store, **options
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
    new = parse_new_request(target, state, request)
    if request.until is not None:
        raise ValueError("until is for generate_many; in a loop of your own, call finish")
    state, new = match_shapes(state if donate else copy_tree(state), new)
    state = place(target, drafter, state, row == np.arange(rows, dtype=np.int32), new)
    return run_prefill(target, drafter, state, admitted=True)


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
@per_shard(shared=("new",))
def place(
    target: Target, drafter: Drafter | None, state: State, which: jax.Array, new: NewRequest
) -> State:
    """Puts a request in a row, after `match_shapes`. It must be prefilled before a round."""
    text, requests, invalid = start.validate_prompts(new.text, new.requests, state.vocab_size)
    state = _release(target, drafter, state, which)
    state = _write_rows(state, which, Status.RUNNING, text, requests)
    budget = state.tree_budget and state.tree_budget.drop_unprofitable(state.running)
    state = dataclasses.replace(state, tree_budget=budget)
    return finish_requests(state, {Status.INVALID_INPUT: which & invalid})


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def _release(target: Target, drafter: Drafter | None, state: State, which: jax.Array) -> State:
    """The cache needs no clearing: the row's next block starts at 0."""
    if drafter is not None:
        shape = len(which), state.text.shape[1], state.nodes, state.vocab_size
        setup = start.setup_for(target, drafter, *shape, state.requests.rule, state.implementation)
        state = dataclasses.replace(state, draft=reset(drafter, state.draft, which, setup))
    if state.tree_budget is not None:
        state = dataclasses.replace(state, tree_budget=state.tree_budget.reset(which))
    progress = jax.tree.map(lambda old: select(which, old.dtype.type(0), old), state.progress)
    empty = state.with_requests(prompt_lengths=np.int32(0), budgets=np.int32(0)).requests
    state = _write_rows(state, which, Status.EMPTY, np.int32(-1), empty)
    return paging.free_pages(target, dataclasses.replace(state, progress=progress))


def _write_rows(state: State, which: jax.Array, status: Status, text: Any, new: Requests) -> State:
    def write(new: Any, old: jax.Array) -> jax.Array:
        return old if new is old else select(which, new, old)

    return dataclasses.replace(
        state,
        status=write(int(status), state.status),
        text=write(text, state.text),
        lengths=write(new.prompt_lengths, state.lengths),
        requests=jax.tree.map(write, new, state.requests),
    )
