"""Block tables: which pages of the pool each request holds, and where its slots lie in the pool.

A cache is `[B, layers, 2, kv_heads, S, D]`, keys before values. A pool is a cache with B = 1 that
all requests share. Its block table, int32 `[B, W]`, lists each request's pages and then -1. There
is no free list: a page's reference count is how often the table names it, so none can leak.

A request's slots wrap around at the end of its row of the cache, or of the block table.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.devices import on_gpu
from specjax._util.indexing import take, within
from specjax.ops._slots import read_slots, write_slots

SLOT_AXIS = 4


def page_counts(table: jax.Array) -> jax.Array:
    return (table >= 0).sum(1, dtype=jnp.int32)


def is_free(table: jax.Array, pages: int) -> jax.Array:
    """bool [pages]."""
    return jnp.ones(pages, bool).at[table].set(False, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnames=("pages", "implementation"))
def resize(
    table: jax.Array,
    wanted: jax.Array,
    pages: int,
    implementation: Implementation,
    order: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Leaves each request `wanted` [B] pages. Returns the table, and bool [B]: which succeeded.

    Surplus pages are freed first. Then each request in order gets all that it lacks, or nothing.
    On a GPU, a request that is refused for the earlier ones' sake holds up the later ones too.

    Args:
        order: int32 [pages], in which free pages are taken. By default the lowest come first, so
            that a request's pages tend to be neighbours in memory.
    """
    batch, width = table.shape
    wanted = wanted.clip(0, width)
    table = jnp.where(jnp.arange(width)[None] < wanted[:, None], table, -1)
    held = page_counts(table)
    lacking = wanted - held

    def grow(table: jax.Array) -> tuple[jax.Array, jax.Array]:
        free = is_free(table, pages)
        count = _first_fit(lacking, free.sum())
        ids = jnp.arange(pages, dtype=jnp.int32)
        if order is not None:
            ids, free = order, free[order]
        rank = jnp.where(free, jnp.cumsum(free) - 1, pages)
        queue = jnp.full_like(ids, -1).at[rank].set(ids, mode="drop")[None]
        first = jnp.cumsum(count) - count
        fresh = read_slots(
            queue, first * 0, first, size=width, count=count, implementation=implementation
        )
        rows = jnp.arange(batch, dtype=jnp.int32)
        table = write_slots(table, rows, held, fresh, count=count, implementation=implementation)
        return table, count == lacking

    if on_gpu():
        return grow(table)
    return jax.lax.cond(lacking.any(), grow, lambda table: (table, lacking == 0), table)


def _first_fit(lacking: jax.Array, free: jax.Array) -> jax.Array:
    """How many pages each request gets. Unless the pool is short, the loop does not run."""
    if on_gpu():
        count = jnp.where(lacking <= free, lacking, 0)
        return jnp.where(jnp.cumsum(count) <= free, count, 0)

    def refuse_one(count: jax.Array) -> jax.Array:
        overdrawn = jnp.argmax(jnp.cumsum(count) > free)
        return jnp.where(jnp.arange(len(count)) == overdrawn, 0, count)

    return jax.lax.while_loop(lambda count: count.sum() > free, refuse_one, lacking)


def slot_count(cache: jax.Array, table: jax.Array | None, page_size: int) -> int:
    """How many slots a request has before they wrap around."""
    return cache.shape[SLOT_AXIS] if table is None else table.shape[1] * page_size


def slot_mapping(
    cache: jax.Array, table: jax.Array | None, page_size: int, start: jax.Array, nodes: jax.Array
) -> jax.Array:
    """Where slots `start` [B] + `nodes` [B, T] lie on the cache's slot axis; -1 without a page."""
    length = slot_count(cache, table, page_size)
    slots = (start[:, None] % length + nodes) % length
    if table is None:
        return slots
    page = take(table, slots // page_size)
    in_pool = within(page, cache.shape[SLOT_AXIS] // page_size)
    return jnp.where(in_pool, page * page_size + slots % page_size, -1)


def index(cache: jax.Array, layers: jax.Array, slots: jax.Array) -> tuple[jax.Array, ...]:
    """Selects `[B, len(layers), 2, kv_heads, T, D]`, for `slots` [B, T] from `slot_mapping`.

    Every leading axis gets an index, because XLA would transpose the cache to slice one.
    """
    rows, _, kinds, heads, _ = jnp.indices((len(cache), 1, *cache.shape[2:4], 1), jnp.int32, True)
    return rows, layers.reshape(1, -1, 1, 1, 1), kinds, heads, slots[:, None, None, None]


def commit(
    cache: jax.Array,
    table: jax.Array | None,
    start: jax.Array,
    path: jax.Array,
    count: jax.Array,
    page_size: int,
    implementation: Implementation,
) -> jax.Array:
    """`commit_kv` through a block table or a ring buffer. A move that lacks a page is dropped."""
    start, path = start.astype(jnp.int32), path.astype(jnp.int32)
    step = jnp.broadcast_to(jnp.arange(path.shape[1], dtype=jnp.int32), path.shape)
    sources = slot_mapping(cache, table, page_size, start, path)
    destinations = slot_mapping(cache, table, page_size, start, step)
    moves = (step < count[:, None]) & (path != step) & (start[:, None] >= 0) & (sources >= 0)
    moves &= within(path, slot_count(cache, table, page_size))
    ends = (jnp.where(moves, at, -1).reshape(len(cache), -1) for at in (sources, destinations))
    return dispatch(implementation, cache, *ends, xla=_move_xla, ffi=_move_ffi)


def _move_xla(cache: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    layers = jnp.arange(cache.shape[1], dtype=jnp.int32)
    moved = cache.at[index(cache, layers, sources)].get(mode="clip", wrap_negative_indices=False)
    at = cache.at[index(cache, layers, destinations)]
    return at.set(moved, mode="drop", wrap_negative_indices=False)


def _move_ffi(cache: jax.Array, *ends: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    return native.call("move_kv", result, cache, *ends, in_place={0: 0}, axis=np.int64(SLOT_AXIS))
