"""Moves one request's part of a cache to another row, for sharing a prefix.

A cache is any pytree of `KvCache`s and of arrays with the requests on axis 0. The pages of its
`shared_pool` are shared by reference, and all else is copied.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._nn import block_table
from specjax._nn.block_table import SLOT_AXIS
from specjax._nn.delta_net import DeltaCache
from specjax._nn.kv_cache import KvCache
from specjax._util.checks import INT32
from specjax._util.indexing import slice_row

Tree = TypeVar("Tree")


def shared_pool(cache: Any) -> KvCache | None:
    """The paged part, unless a sliding window makes requests overwrite their old slots."""
    paged = [part for part in _parts(cache) if _is_kv(part) and part.table is not None]
    return paged[0] if len(paged) == 1 and paged[0].window is None else None


def replace_pool(cache: Tree, **changes: Any) -> Tree:
    pool: Any = shared_pool(cache)
    return _map(lambda part: dataclasses.replace(part, **changes) if part is pool else part, cache)


def needs_copies(cache: Any) -> bool:
    """Whether a request has anything outside the shared pool."""
    return len(_parts(cache)) > (shared_pool(cache) is not None)


def rewind_limit(cache: Any) -> int:
    """The longest text that the cache can be cut back from, to any prefix of it."""

    def limit(part: Any) -> int:
        if not _is_kv(part):
            return 0
        return INT32.max if part.window is None else part.window - 1

    return min(map(limit, _parts(cache)), default=INT32.max)


def caches_in(tree: Any) -> list[Any]:
    """Those among the other things in a drafter's state."""
    return list(filter(_is_cache, jax.tree.leaves(tree, is_leaf=_is_cache)))


def replace_caches(tree: Tree, caches: list[Any]) -> Tree:
    new = iter(caches)
    return jax.tree.map(lambda x: next(new) if _is_cache(x) else x, tree, is_leaf=_is_cache)


def read_row(cache: Any, row: jax.Array, most_slots: int = INT32.max) -> list[Any]:
    """A copy of what the request has outside the shared pool, with about `most_slots` at most."""
    pool = shared_pool(cache)

    def read_dense(kv: jax.Array) -> jax.Array:
        return _resize(slice_row(kv, row), min(most_slots, kv.shape[SLOT_AXIS]))

    def read(part: Any) -> Any:
        if not _is_kv(part):
            return slice_row(part, row)
        if part.table is None:
            return jax.tree.map(read_dense, part.kv)
        table = slice_row(part.table, row)[:, : -(-most_slots // part.page_size)]
        slots = jnp.arange(table.size * part.page_size, dtype=jnp.int32)[None]
        slots = block_table.slot_mapping(part.kv, table, part.page_size, slots[:, 0], slots)
        layers = jnp.arange(part.kv.shape[1], dtype=jnp.int32)
        at = part.kv.at[block_table.index(part.kv, layers, slots)]
        return at.get(mode="clip", wrap_negative_indices=False)

    return [None if part is pool else read(part) for part in _parts(cache)]


def write_row(cache: Tree, row: jax.Array, copies: list[Any]) -> Tree:
    """Stores `read_row`'s result, which may come from a cache with other sizes.

    If the cache is paged, only the slots that the request has pages for are written.
    """
    copy_of = iter(copies)

    def write(part: Any) -> Any:
        if (copy := next(copy_of)) is None:
            return part
        if not _is_kv(part):
            return _set_row(part, row, copy, "xla")
        if part.table is not None:
            return _write_pages(part, part.table[row], copy)

        def write_dense(kv: jax.Array, own: jax.Array) -> jax.Array:
            return _set_row(kv, row, _resize(own, kv.shape[SLOT_AXIS]), part.implementation)

        return dataclasses.replace(part, kv=jax.tree.map(write_dense, part.kv, copy))

    return _map(write, cache)


def share_pages(cache: Tree, which: jax.Array, pages: jax.Array, length: jax.Array) -> Tree:
    """Gives the rows among `which` [B] those of `pages` [W] that `length` tokens fill."""
    if (pool := shared_pool(cache)) is None:
        return cache
    assert pool.table is not None
    full = jnp.arange(len(pages)) < length // pool.page_size
    return replace_pool(
        cache, table=jnp.where(which[:, None] & full[None], pages[None], pool.table)
    )


def copy_partial_page(cache: Tree, row: jax.Array, pages: jax.Array, length: jax.Array) -> Tree:
    """Copy-on-write: the request gets its own copy of the page in which the prefix ends.

    Call it after `share_pages` and `reserve`. A source that was just evicted is still unwritten.
    """
    if (pool := shared_pool(cache)) is None:
        return cache
    assert pool.table is not None
    size, last = pool.page_size, length // pool.page_size
    page = jax.lax.dynamic_slice_in_dim(pool.kv, pages[last].clip(0) * size, size, SLOT_AXIS)
    destination = jnp.where(length % size > 0, pool.table[row, last], -1)
    return replace_pool(cache, kv=_write_page(pool, pool.kv, destination, page))


def _write_pages(part: KvCache, pages: jax.Array, copy: jax.Array) -> KvCache:
    size = part.page_size

    def write(i: jax.Array, kv: jax.Array) -> jax.Array:
        page = jax.lax.dynamic_slice_in_dim(copy, i * size, size, SLOT_AXIS)
        return _write_page(part, kv, pages[i], page)

    count = jnp.minimum((pages >= 0).sum(dtype=jnp.int32), copy.shape[SLOT_AXIS] // size)
    return dataclasses.replace(part, kv=jax.lax.fori_loop(jnp.int32(0), count, write, part.kv))


def _write_page(part: KvCache, kv: jax.Array, page: jax.Array, entries: jax.Array) -> jax.Array:
    """A `page` of -1 writes nothing."""
    start, how = page[None] * part.page_size, _ffi_or_xla(part.implementation)
    return ops.write_kv(kv, entries, start, axis=SLOT_AXIS, implementation=how)


def _set_row(
    array: jax.Array, row: jax.Array, own: jax.Array, implementation: Implementation
) -> jax.Array:
    def xla(array: jax.Array, own: jax.Array, row: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, own, row, 0)

    # To update a bfloat16 buffer, jax 0.10 widens all of it.
    def ffi(array: jax.Array, own: jax.Array, row: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return native.call("write_row", result, array, own, jnp.int32(row)[None], in_place={0: 0})

    return dispatch(_ffi_or_xla(implementation), array, own, row, xla=xla, ffi=ffi)


def _ffi_or_xla(implementation: Implementation) -> Implementation:
    """A copy gains nothing from a GPU kernel of its own."""
    return "ffi" if implementation == "ffi" else "xla"


def _resize(kv: jax.Array, slots: int) -> jax.Array:
    """A ring changes size only while its text has not wrapped, so a position keeps its slot."""
    spare = [(0, (slots - n) * (axis == SLOT_AXIS), 0) for axis, n in enumerate(kv.shape)]
    return jax.lax.pad(kv, jnp.zeros((), kv.dtype), spare)


def _parts(cache: Any) -> list[Any]:
    return jax.tree.leaves(cache, is_leaf=_is_kv)


def _map(function: Callable[[Any], Any], cache: Tree) -> Tree:
    return jax.tree.map(function, cache, is_leaf=_is_kv)


def _is_kv(node: Any) -> bool:
    return isinstance(node, KvCache)


def _is_cache(node: Any) -> bool:
    return isinstance(node, KvCache | DeltaCache)
