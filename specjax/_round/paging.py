"""Allocates a paged target's KV cache among the requests. For any other target it does nothing.

When the pool is short, a request first runs a smaller tree and then waits. If the longest request
would have to wait, the shortest are preempted instead: their pages are freed, and their KV cache is
recomputed once there is room. So every round emits a token or finishes a request, unless it
runs while a prefill is paused.

Preemption touches only the target's cache. The text, the drafter's state and `committed` stay as
they are, which is why the output cannot change.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._protocols import Target
from specjax._round.stopping import finish_requests
from specjax._round.tree import DraftTree
from specjax._state.state import State
from specjax._status import Status
from specjax._targets import chunk_width, feed_text, is_paged, reserve
from specjax._util.control_flow import cond_in_place
from specjax._util.devices import on_gpu


class _Allocation(NamedTuple):
    cache: Any
    slots: jax.Array  # int32 [B]: what each request has pages for


def allocate_pages(target: Target, state: State, tree: DraftTree) -> tuple[State, DraftTree]:
    """Allocates pages for a round, and prunes each tree to the nodes that got them."""
    if not is_paged(target):
        return state, tree
    with jax.named_scope("pages"):
        valid, committed = tree.block.valid, state.progress.committed
        node = jnp.arange(valid.shape[1], dtype=jnp.int32)[None]
        most = committed + jnp.where(valid, node + 1, 1).max(1)
        # Under rejection sampling, pruning would change the tokens: the tree runs whole or waits.
        least = committed + 1 if state.requests.rule._allows_pruning else most
        asking = state.running

        def schedule_and_recompute(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, slots, resumed = _schedule(target, *carry, asking, least, most)
            return _recompute(target, state, resumed), slots

        state, slots = _try_allocate(target, state, asking, most)
        if on_gpu():
            # One test then stands for all the loops inside, each of which would wait for the host.
            needed = (asking & ((slots < most) | ~is_resident(state))).any()
            state, slots = cond_in_place(needed, schedule_and_recompute, (state, slots))
        else:
            state, slots = schedule_and_recompute((state, slots))
        return state, tree.prune(jnp.where(slots >= least, slots - committed, 0))


def allocate_prompt_pages(
    target: Target, state: State, waiting: jax.Array
) -> tuple[State, jax.Array]:
    """Allocates pages for the whole prompts of the `waiting` [B], and says which got them."""
    if not is_paged(target):
        return state, waiting
    lengths = state.requests.prompt_lengths
    state, slots = _try_allocate(target, state, waiting, lengths)
    state, slots, _ = _schedule(target, state, slots, waiting, lengths, lengths)
    return state, waiting & (slots >= lengths)


def allocate_after_prefix(
    target: Target, state: State, which: jax.Array
) -> tuple[State, jax.Array]:
    """Allocates the rest of the prompts of `which` [B], where that preempts no request."""
    if not is_paged(target):
        return state, which
    lengths = state.requests.prompt_lengths
    state, slots = _try_allocate(target, state, which, lengths)
    granted = which & (slots >= lengths)
    return state.with_progress(resident=is_resident(state) | granted), granted


def free_pages(target: Target, state: State) -> State:
    """Frees the pages of rejected drafts, and of requests that have finished."""
    if not is_paged(target):
        return state
    with jax.named_scope("pages"):
        cache, _ = reserve(target, state.cache, _slots_in_use(state))
        return dataclasses.replace(state, cache=cache)


def _slots_in_use(state: State) -> jax.Array:
    slots = jnp.maximum(state.progress.committed, state.requests.prompt_lengths)
    finished = state.progress.committed if state.keeps_finished else 0
    slots = jnp.where(state.running | state.paused, slots, finished)
    return jnp.where(is_resident(state), slots, 0)


def is_resident(state: State) -> jax.Array:
    if state.progress.resident is None:
        raise TypeError("target must be the one that `init` got, which had no pages")
    return state.progress.resident


def _try_allocate(
    target: Target, state: State, asking: jax.Array, most: jax.Array
) -> tuple[State, jax.Array]:
    """Tries to allocate `most` slots for the `asking`. Returns the slots [B] that each then has."""
    cache, slots = _allocate(target, _Allocation(state.cache, _slots_in_use(state)), asking, most)
    return dataclasses.replace(state, cache=cache), slots


def _schedule(
    target: Target,
    state: State,
    slots: jax.Array,
    asking: jax.Array,
    least: jax.Array,
    most: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """After `_try_allocate`, each of the `asking` gets `least` to `most` slots, or no more.

    Returns:
        The state, each request's slots, and which requests got pages that do not hold their text.
    """

    def when_short(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, slots = _preempt_for_longest(target, carry[0], asking, least)
        resident, waiting = state.running & is_resident(state), asking & state.running
        held = _allocate(target, _Allocation(state.cache, slots), waiting & resident, least)
        held = _resume(target, held, waiting & ~resident, least)
        if least is not most:
            held = _grow(target, held, jnp.where(waiting & (held.slots >= least), most, 0))
        return dataclasses.replace(state, cache=held.cache), held.slots

    short = (asking & (slots < most)).any()
    state, slots = cond_in_place(short, when_short, (state, slots))
    resumed = asking & ~is_resident(state) & (slots >= least)
    return state.with_progress(resident=is_resident(state) | resumed), slots, resumed


def _preempt_for_longest(
    target: Target, state: State, asking: jax.Array, least: jax.Array
) -> tuple[State, jax.Array]:
    """Preempts the shortest requests until the longest has its `least` slots.

    A request that cannot fit even when it has the whole pool finishes with `OUT_OF_PAGES`. While a
    prefill is paused it only waits: that prompt could not be recomputed, and will soon be done.
    """

    def attempt(carry: tuple[Any, State, jax.Array]) -> tuple[Any, State, jax.Array]:
        state = carry[1]
        resident = (state.running | state.paused) & is_resident(state)
        state = state.with_progress(resident=resident)  # Finished requests give way first.
        waiting = asking & state.running
        longest = _pick(state.lengths, waiting & (resident | ~(waiting & resident).any()))
        held = _allocate(target, _Allocation(state.cache, _slots_in_use(state)), longest, least)
        refused = (longest & (held.slots < least)).any() & ~state.paused.any()
        victim = refused & _pick(-state.lengths, resident & ~longest)
        state = dataclasses.replace(state, cache=held.cache)
        state = state.with_progress(resident=is_resident(state) & ~victim)
        too_long = refused & longest & ~victim.any()
        return refused, finish_requests(state, {Status.OUT_OF_PAGES: too_long}), held.slots

    return jax.lax.while_loop(lambda carry: carry[0], attempt, (True, state, least))[1:]


def _resume(
    target: Target, held: _Allocation, preempted: jax.Array, least: jax.Array
) -> _Allocation:
    """Longest first, up to the first that does not fit, or two could keep preempting each other."""

    def attempt(carry: tuple[_Allocation, jax.Array]) -> tuple[_Allocation, jax.Array]:
        held, left = carry
        first = _pick(least, left)
        held = _allocate(target, held, first, least)
        return held, left & ~first & (first & (held.slots >= least)).any()

    return jax.lax.while_loop(lambda carry: carry[1].any(), attempt, (held, preempted))[0]


def _grow(target: Target, held: _Allocation, wanted: jax.Array) -> _Allocation:
    """Asks for `wanted` [B] slots, and for half the difference after each refusal."""

    def attempt(carry: tuple[_Allocation, jax.Array]) -> tuple[_Allocation, jax.Array]:
        held, wanted = carry
        held = _allocate(target, held, wanted > held.slots, wanted)
        return held, held.slots + (wanted - held.slots) // 2

    return jax.lax.while_loop(
        lambda carry: (carry[1] > carry[0].slots).any(), attempt, (held, wanted)
    )[0]


def _allocate(
    target: Target, held: _Allocation, asking: jax.Array, slots: jax.Array
) -> _Allocation:
    cache, granted = reserve(target, held.cache, jnp.where(asking, slots, held.slots))
    return _Allocation(cache, jnp.where(asking & granted, slots, held.slots))


def _recompute(target: Target, state: State, resumed: jax.Array) -> State:
    """Fills the cache again with the committed text of requests that had been preempted."""
    (batch, capacity), end = state.text.shape, state.progress.committed
    width = chunk_width(target, batch, capacity, state.requests.rule._by_probability)
    cache, _ = feed_text(target, state.cache, state.text, jnp.where(resumed, 0, end), end, width)
    return dataclasses.replace(state, cache=cache)


def _pick(score: jax.Array, among: jax.Array) -> jax.Array:
    """bool [B]: the first request of the highest score, if there is any."""
    best = jnp.argmax(jnp.where(among, score, jnp.iinfo(jnp.int32).min))
    return among & (jnp.arange(len(among)) == best)
