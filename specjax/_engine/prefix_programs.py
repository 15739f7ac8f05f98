"""The compiled programs with which a prefix cache reads and writes a state."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._nn import cache_rows
from specjax._protocols import Drafter, Target
from specjax._round.paging import free_pages, is_resident
from specjax._round.prefix_sharing import (
    best_parent,
    load_prefix,
    observe_skipped_text,
    row_caches,
)
from specjax._sharding.mesh import per_shard
from specjax._state.state import State
from specjax._util.control_flow import cond_in_place
from specjax._util.records import on_mesh, record


@record
class Copies:
    parts: Any = on_mesh(per_device=True)


class Hit(NamedTuple):
    """What the snapshots allow for a prompt. The pool may hold less."""

    length: int
    rewinds: bool = True
    copies: Copies | None = None


def load_hit(target: Target, drafter: Drafter | None, state: State, row: int, hit: Hit) -> State:
    """Starts the request that waits in `row` after its cached prefix. It donates the state."""
    which = np.arange(len(state.status)) == row
    return _load(target, drafter, state, which, hit) if hit.length else state


def compile_snapshot(target: Target, drafter: Drafter | None, state: State, slots: int) -> State:
    """Copies and loads a snapshot of so many slots, for no row. It donates the state."""
    no_row = np.zeros(len(state.status), bool)
    return _load(target, drafter, state, no_row, Hit(1, True, copy_row(state, no_row, slots)))


def cached_prefix(state: State, text: jax.Array, hit: Hit) -> tuple[Any, jax.Array]:
    """The pages that hold the usable prefix of `text` [C], if there is a pool, and its length."""
    pool = cache_rows.shared_pool(state.cache)
    if pool is None or pool.index is None or pool.table is None:
        return None, jnp.int32(hit.length)
    pages, length = pool.index.match(text, pool.table.shape[1])
    length = jnp.minimum(length, hit.length).astype(jnp.int32)
    return pages, jnp.where(hit.rewinds | (length == hit.length), length, 0)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def _load(
    target: Target, drafter: Drafter | None, state: State, which: jax.Array, hit: Hit
) -> State:
    row, before = jnp.argmax(which), state.progress.committed
    pages, length = cached_prefix(state, state.text[row], hit)
    copies = None if hit.copies is None else hit.copies.parts
    # One that will get more from a fork should not take pages for all the rest of its prompt now.
    worth_it = (length > 0) & (length >= best_parent(state, row)[1])
    state = cond_in_place(
        (which & state.waiting).any() & worth_it,
        lambda state: load_prefix(target, state, row, length, pages, copies),
        state,
    )
    return observe_skipped_text(target, drafter, state, before)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def index_and_free(target: Target, drafter: Drafter | None, state: State) -> State:
    """Puts every request's text in the pool's index, and frees the pages of finished requests."""
    if cache_rows.shared_pool(state.cache) is not None:
        cache = cache_rows.replace_pool(state.cache, index=_insert(state))
        state = dataclasses.replace(state, cache=cache)
    resident = state.running & is_resident(state)
    return free_pages(target, state.with_progress(resident=resident))


@jax.jit
@per_shard()
def updated_index(state: State) -> Copies:
    return Copies(_insert(state))


def _insert(state: State) -> Any:
    pool: Any = cache_rows.shared_pool(state.cache)
    committed = jnp.where(is_resident(state), state.progress.committed, 0)
    return pool.index.insert(pool.table, state.text, committed)


@functools.partial(jax.jit, static_argnames="slots")
@per_shard(static=("slots",))
def copy_row(state: State, which: jax.Array, slots: int) -> Copies:
    return Copies(cache_rows.read_row(row_caches(state), jnp.argmax(which), slots))
