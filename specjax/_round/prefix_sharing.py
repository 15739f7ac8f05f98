"""Computes a prefix that several waiting prompts have in common once.

A request whose prompt starts like that of an earlier row waits. That row, its parent, is prefilled
up to where the two differ, and the request is forked from it there. Stopping at that very token
serves sliding windows and recurrent layers too, whose caches cannot be cut back.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax import _drafting, _targets
from specjax._capabilities import DrafterCapabilities
from specjax._nn import cache_rows
from specjax._protocols import Drafter, Output, Pass, Target, text_at
from specjax._round.paging import allocate_after_prefix, free_pages
from specjax._round.rules import Rule
from specjax._sharding.mesh import per_shard
from specjax._state.state import State
from specjax._util.checks import INT32

# A fork costs a copy of the row and may cost a pass, which a very short prefix does not repay.
_SHORTEST_PREFIX = 16
_SLOTS_COPIED_PER_TOKEN = 128  # in the time that it takes to compute one token


class Forks(NamedTuple):
    """Each is int32 [B]. On a mesh, a device counts only its own rows."""

    parents: jax.Array  # the row to fork from, or -1
    lengths: jax.Array  # the prefix that is taken from it
    ends: jax.Array  # how far each request may be prefilled before the next `fork`


def why_not_shared(target: Target, drafter: Drafter | None, rule: Rule) -> str | None:
    """Why every prompt must be run in full, if it must."""
    if not _targets.can_copy_rows(target):
        return f"the cache of a {type(target).__name__} cannot be copied"
    if drafter is not None and not _drafting.can_skip_prefixes(drafter):
        return f"this {type(drafter).__name__} must be shown the whole prompt"
    if drafter is not None and rule._by_probability:
        # What a drafter has learned depends on how it was shown the prompt.
        return f"under the rule {type(rule).__name__} the drafts decide the tokens"
    return None


def drafter_lookahead(state: State) -> int:
    """How many tokens past a prefix must agree too: a draft head's slot holds the next token."""
    return int(bool(cache_rows.caches_in(state.draft)))


def row_caches(state: State) -> Any:
    """All that depends on a request's text: the target's cache and the drafter's."""
    return state.cache, cache_rows.caches_in(state.draft)


def best_parent(state: State, row: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The row that `row` should fork from and the length of their prefix, or -1 and 0."""
    (batch, capacity), waiting = state.text.shape, state.waiting
    committed, lengths = state.progress.committed, state.requests.prompt_lengths
    resident = waiting if state.progress.resident is None else state.progress.resident
    positions = jnp.arange(capacity, dtype=jnp.int32)[None]
    common = jnp.where(state.text == state.text[row][None], capacity, positions).min(1)
    # Both keep a token to run: the request for its logits, and the parent so as not to finish yet.
    shared = jnp.minimum(common - drafter_lookahead(state), jnp.minimum(lengths, lengths[row]) - 1)
    usable = waiting & (jnp.arange(batch) < row) & (committed < shared)
    # A request with pages never waits for one without, which could preempt it.
    usable &= resident | ~resident[row]
    parent = jnp.argmax(jnp.where(usable, shared, 0)).astype(jnp.int32)

    pool = cache_rows.shared_pool(state.cache)
    shortest = _SHORTEST_PREFIX if pool is None else min(_SHORTEST_PREFIX, pool.page_size)
    copy_cost = capacity // _SLOTS_COPIED_PER_TOKEN * cache_rows.needs_copies(state.cache)
    least = jnp.where(common[parent] == capacity, 1, shortest).clip(copy_cost)
    forks = waiting[row] & usable[parent] & (shared[parent] - committed[row] >= least)
    return jnp.where(forks, parent, -1), jnp.where(forks, shared[parent], 0)


def plan_forks(state: State) -> Forks:
    batch, waiting = len(state.status), state.waiting
    committed, lengths = state.progress.committed, state.requests.prompt_lengths
    parents, shared = jax.lax.map(functools.partial(best_parent, state), jnp.arange(batch))
    at_parents = jnp.full(batch, INT32.max, jnp.int32).at[parents]
    stops = at_parents.min(shared, mode="drop", wrap_negative_indices=False)
    ends = jnp.where(waiting & (parents < 0), jnp.minimum(lengths, stops), committed)
    return Forks(parents, shared, ends)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def fork(target: Target, drafter: Drafter | None, state: State, forks: Forks) -> State:
    """Forks each request whose parent has reached the end of their common prefix."""
    before = state.progress.committed
    due = (forks.parents >= 0) & (before[forks.parents] == forks.lengths)

    def fork_first(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, due = carry
        row = jnp.argmax(due)
        parent, pool = forks.parents[row], cache_rows.shared_pool(state.cache)
        pages = None if pool is None or pool.table is None else pool.table[parent]
        copies = cache_rows.read_row(row_caches(state), parent)
        state = load_prefix(target, state, row, forks.lengths[row], pages, copies)
        return state, due.at[row].set(False)

    state, _ = jax.lax.while_loop(lambda carry: carry[1].any(), fork_first, (state, due))
    return observe_skipped_text(target, drafter, state, before)


def load_prefix(
    target: Target,
    state: State,
    row: jax.Array,
    length: jax.Array,
    pages: Any,
    copies: list[Any] | None,
) -> State:
    """Starts a waiting request after its first `length` tokens, unless its prompt gets no pages.

    Args:
        pages: int32 [W], where the shared pool holds those tokens; None if there is no such pool.
        copies: the rest of the `row_caches`, from `read_row`.
    """
    which = jnp.arange(len(state.status)) == row
    cache = cache_rows.share_pages(state.cache, which, pages, length)
    state, loads = allocate_after_prefix(target, dataclasses.replace(state, cache=cache), which)
    state = free_pages(target, state)  # the shared ones, if it was refused
    caches = cache_rows.copy_partial_page(row_caches(state), row, pages, length)
    cache, drafters = caches if copies is None else cache_rows.write_row(caches, row, copies)
    skipped = jnp.where(loads, length - state.progress.committed, 0)
    state = state.with_progress(
        committed=state.progress.committed + skipped,
        cached_tokens=state.progress.cached_tokens + skipped,
    )
    draft = cache_rows.replace_caches(state.draft, drafters)
    return dataclasses.replace(state, cache=cache, draft=draft)


def observe_skipped_text(
    target: Target, drafter: Drafter | None, state: State, start: jax.Array
) -> State:
    """Shows a drafter that learns from text the tokens from `start` [B] up to `committed`."""
    if (observe := DrafterCapabilities(drafter)._observe_text) is None:
        return state
    text, end = state.text, state.progress.committed
    width = _targets.chunk_width(target, len(text), text.shape[1], isolated=False)

    def show(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        position, draft = carry
        count = (end - position).clip(0, width)
        block = _targets.chain(text_at(text, position, width), position, count)
        tokens = jnp.where(block.valid, text_at(text, position + 1, width), -1)
        output = Output(None)  # type: ignore[arg-type]
        seen = Pass(block, output, _targets.whole_path(block), count, tokens, text, prompt=True)
        return position + count, observe(draft, seen)

    _, draft = jax.lax.while_loop(lambda carry: (carry[0] < end).any(), show, (start, state.draft))
    return dataclasses.replace(state, draft=draft)
