"""Runs the waiting prompts to their ends: plan the forks, prefill, fork, and again."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._engine.prefix_cache import PrefixStore
from specjax._engine.time_slices import time_slices
from specjax._protocols import Drafter, Target
from specjax._round.prefill import (
    admits_by_row,
    can_prefill_by_row,
    is_cheaper_by_row,
    prefill,
    prefill_by_row,
)
from specjax._round.prefix_sharing import Forks, fork, plan_forks, why_not_shared
from specjax._sharding.mesh import per_shard, to_host
from specjax._state.state import State
from specjax._status import Status
from specjax._util.checks import is_traced
from specjax._util.control_flow import switch_in_place


def run_prefill(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: Any = None,
    *,
    admitted: bool = False,
    store: PrefixStore | None = None,
) -> State:
    """Donates the state.

    Args:
        admitted: whether the prompts have come among running requests.
        store: where their snapshots go.
    """
    slices = time_slices()
    while not is_traced((target, drafter, state)):
        if not waiting_rows(state).any():
            return state
        stops: Any = store.snapshot_points(state) if store else -1
        state = prefill_slice(target, drafter, state, bitmask, next(slices), stops, admitted)
        if store:
            store.save_prompts(state, stops)
    if not admitted and _may_share(target, drafter, state):
        return _prefill_and_fork(target, drafter, state, bitmask)
    return _program(target, drafter, state, admitted)(target, drafter, state, bitmask)


def waiting_rows(state: State) -> np.ndarray:
    """`State.waiting` of a concrete state, without a program to compile."""
    status, committed, lengths = to_host(
        (state.status, state.progress.committed, state.requests.prompt_lengths)
    )
    return (status == Status.RUNNING) & (committed < lengths)


def prefill_slice(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: Any,
    chunks: int,
    stops: Any,
    admitted: bool,
) -> State:
    """At most `chunks` passes for each prompt, up to its entry of `stops` [B] unless that is -1.

    What forks need is compiled once there is one.
    """
    program = _program(target, drafter, state, admitted)
    ends = np.where(stops < 0, to_host(state.requests.prompt_lengths), stops).astype(np.int32)
    if _may_share(target, drafter, state) and waiting_rows(state).sum() > 1:
        forks, by_row = to_host(_plan(target, drafter, state))
        if (forks.parents >= 0).any():
            program = prefill_by_row if by_row.any() else program
            state = program(target, drafter, state, bitmask, chunks, np.minimum(ends, forks.ends))
            return fork(target, drafter, state, forks)
    return program(target, drafter, state, bitmask, chunks, ends)


def _may_share(target: Target, drafter: Drafter | None, state: State) -> bool:
    return len(state.status) > 1 and not why_not_shared(target, drafter, state.requests.rule)


def _program(
    target: Target, drafter: Drafter | None, state: State, admitted: bool
) -> Callable[..., State]:
    by_row = admitted and len(state.status) > 1 and admits_by_row(target, drafter)
    return prefill_by_row if by_row else prefill


@jax.jit
@per_shard()
def _plan(target: Target, drafter: Drafter | None, state: State) -> tuple[Forks, jax.Array]:
    """The forks, and bool [B]: whether to run the prompts that they wait for one by one."""
    forks = plan_forks(state)
    by_row = (forks.parents >= 0).any() & is_cheaper_by_row(target, drafter, state, forks.ends)
    return forks, jnp.broadcast_to(by_row, forks.ends.shape)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def _prefill_and_fork(target: Target, drafter: Drafter | None, state: State, bitmask: Any) -> State:
    """The whole loop as one program."""

    def run(state: State) -> State:
        forks, by_row = _plan(target, drafter, state)
        together, one_by_one = (
            functools.partial(program, target, drafter, bitmask=bitmask, ends=forks.ends)
            for program in (prefill, prefill_by_row)
        )
        if can_prefill_by_row(target, drafter):
            state = switch_in_place(by_row[0].astype(jnp.int32), (together, one_by_one), state)
        else:
            state = together(state)
        return fork(target, drafter, state, forks)

    return jax.lax.while_loop(lambda state: state.waiting.any(), run, state)
