"""Shares a paged target's pool among the requests. For any other target it does nothing.

When the pool is short, a request first runs a smaller tree and then waits. If the longest request
would have to wait, the shortest are set aside instead: their pages go, and their text is read
again once there is room. So every round emits a token or ends a request.

Being set aside touches only the target's cache. The text, the drafter's state and `committed` stay
as they are, which is why the output cannot change.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._protocols import Block, Target, text_at
from specjax._round import tree as _screen
from specjax._round.append import finish_requests
from specjax._state.state import State
from specjax._status import Status
from specjax._targets import (
    chain,
    chunk_width,
    forward_at,
    is_paged,
    order_after,
    reserve,
    whole_path,
)
from specjax._util.control_flow import cond_in_place


class _Grant(NamedTuple):
    cache: Any
    slots: jax.Array  # int32 [B]: what each request has pages for


def fit(target: Target, state: State, tree: Block) -> tuple[State, Block]:
    """Takes pages for a round, and prunes each tree to the nodes that got them."""
    if not is_paged(target):
        return state, tree
    with jax.named_scope("pages"):
        node = jnp.arange(tree.valid.shape[1], dtype=jnp.int32)[None]
        most = state.committed + jnp.where(tree.valid, node + 1, 1).max(1)
        # Where the tree decides the tokens, it runs whole or not at all.
        least = state.committed + 1 if state.rule._adapts else most
        state, slots, returning = _share(target, state, state.running, least, most)
        state = _read_again(target, state, returning)
        size = jnp.where(slots >= least, slots - state.committed, 0)
        return state, _screen.pruned(tree, node < size[:, None])


def seat(target: Target, state: State, unread: jax.Array) -> tuple[State, jax.Array]:
    """Takes pages for whole prompts, and keeps the `unread` [B] tokens of those that got them."""
    if not is_paged(target):
        return state, unread
    prompts = state.requests.prompt_lengths
    state, slots, _ = _share(target, state, unread > 0, prompts, prompts)
    return state, jnp.where(slots >= prompts, unread, 0)


def give_back(target: Target, state: State) -> State:
    """Releases the pages of rejected drafts, and of requests that have ended."""
    if not is_paged(target):
        return state
    with jax.named_scope("pages"):
        return dataclasses.replace(state, cache=reserve(target, state.cache, _held(state))[0])


def _held(state: State) -> jax.Array:
    slots = jnp.maximum(state.committed, state.requests.prompt_lengths)
    return jnp.where(state.running & _resident(state), slots, 0)


def _resident(state: State) -> jax.Array:
    if state.resident is None:
        raise TypeError("target must be the one that `init` got, which had no pages")
    return state.resident


def _share(
    target: Target, state: State, asking: jax.Array, least: jax.Array, most: jax.Array
) -> tuple[State, jax.Array, jax.Array]:
    """Gives the `asking` requests from `least` to `most` slots, or leaves them what they had.

    Returns:
        The state, each request's slots, and which requests got pages that do not hold their text.
    """

    def ration(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, slots = _serve_the_longest(target, carry[0], asking, least)
        resident, waiting = state.running & _resident(state), asking & state.running
        grant = _ask(target, _Grant(state.cache, slots), waiting & resident, least)
        grant = _bring_back(target, grant, waiting & ~resident, least)
        if least is not most:
            grant = _grow(target, grant, jnp.where(waiting & (grant.slots >= least), most, 0))
        return dataclasses.replace(state, cache=grant.cache), grant.slots

    cache, slots = _ask(target, _Grant(state.cache, _held(state)), asking, most)
    short = (asking & (slots < most)).any()
    state, slots = cond_in_place(short, ration, (dataclasses.replace(state, cache=cache), slots))
    returning = asking & ~_resident(state) & (slots >= least)
    return dataclasses.replace(state, resident=_resident(state) | returning), slots, returning


def _serve_the_longest(
    target: Target, state: State, asking: jax.Array, least: jax.Array
) -> tuple[State, jax.Array]:
    """Sets others aside until one request has its `least`. One that fails even then is ended."""

    def attempt(carry: tuple[Any, State, jax.Array]) -> tuple[Any, State, jax.Array]:
        state = carry[1]
        resident, waiting = state.running & _resident(state), asking & state.running
        leader = _best(state.lengths, waiting & (resident | ~(waiting & resident).any()))
        cache, slots = _ask(target, _Grant(state.cache, _held(state)), leader, least)
        refused = (leader & (slots < least)).any()
        victim = refused & _best(-state.lengths, resident & ~leader)
        state = dataclasses.replace(state, cache=cache, resident=_resident(state) & ~victim)
        return (
            refused,
            finish_requests(state, {Status.OUT_OF_PAGES: refused & leader & ~victim.any()}),
            slots,
        )

    return jax.lax.while_loop(lambda carry: carry[0], attempt, (True, state, least))[1:]


def _bring_back(target: Target, grant: _Grant, aside: jax.Array, least: jax.Array) -> _Grant:
    """Longest first, and none past one that does not fit, or two could take turns to be read."""

    def attempt(carry: tuple[_Grant, jax.Array]) -> tuple[_Grant, jax.Array]:
        grant, left = carry
        first = _best(least, left)
        grant = _ask(target, grant, first, least)
        return grant, left & ~first & (first & (grant.slots >= least)).any()

    return jax.lax.while_loop(lambda carry: carry[1].any(), attempt, (grant, aside))[0]


def _grow(target: Target, grant: _Grant, wanted: jax.Array) -> _Grant:
    """Asks for `wanted` [B] slots, and for half the difference after each refusal."""

    def attempt(carry: tuple[_Grant, jax.Array]) -> tuple[_Grant, jax.Array]:
        grant, wanted = carry
        grant = _ask(target, grant, wanted > grant.slots, wanted)
        return grant, grant.slots + (wanted - grant.slots) // 2

    return jax.lax.while_loop(
        lambda carry: (carry[1] > carry[0].slots).any(), attempt, (grant, wanted)
    )[0]


def _ask(target: Target, grant: _Grant, asking: jax.Array, slots: jax.Array) -> _Grant:
    cache, granted = reserve(target, grant.cache, jnp.where(asking, slots, grant.slots))
    return _Grant(cache, jnp.where(asking & granted, slots, grant.slots))


def _read_again(target: Target, state: State, returning: jax.Array) -> State:
    """Fills the cache with the committed text of the requests that were set aside."""
    batch, capacity = state.text.shape
    width = chunk_width(target, batch, capacity, state.rule._by_probability)

    def read(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        cache, start = carry
        count = (state.committed - start).clip(max=width)
        block = chain(text_at(state.text, start, width), start, count)
        logits, _, cache = forward_at(target, cache, block, count[:, None] - 1)
        return target.commit(
            cache, block, order_after(logits, whole_path(block)), count
        ), start + count

    first = state.cache, jnp.where(returning, 0, state.committed)
    cache, _ = jax.lax.while_loop(lambda carry: (carry[1] < state.committed).any(), read, first)
    return dataclasses.replace(state, cache=cache)


def _best(score: jax.Array, among: jax.Array) -> jax.Array:
    """bool [B]: the first request of the highest score, if there is any."""
    best = jnp.argmax(jnp.where(among, score, jnp.iinfo(jnp.int32).min))
    return among & (jnp.arange(len(among)) == best)
