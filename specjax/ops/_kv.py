"""Writing a block's entries into a dense KV cache, and keeping only the accepted ones."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, check_implementation, dispatch
from specjax._util.checks import Arguments, static_int
from specjax._util.indexing import Indices, within
from specjax.ops._pallas import kv as kernels

Cache = TypeVar("Cache")


def write_kv(
    cache: Cache,
    rows: Cache,
    start: Indices,
    *,
    axis: int = 1,
    batch_axis: int = 0,
    implementation: Implementation = None,
) -> Cache:
    """Stores entry t of request b in slot `start[b] + t`; in place if the cache is donated.

    An entry whose slot is out of range is dropped. (`dynamic_update_slice` would shift the whole
    block back instead, over live slots.)

    Args:
        cache: an array or a pytree of arrays, with requests on `batch_axis` and S slots on `axis`.
        rows: the same, with T in place of S. Floats are rounded to the cache's dtype.
        start: integers [B].
        axis: the axis of the slots.
        batch_axis: an earlier axis; 1 for a cache that is stacked over layers, `[L, B, S, ...]`.
    """
    check_implementation(implementation)
    start = Arguments().indices("start", start, "B")
    wanted: object = jax.tree.structure(cache)
    if wanted != (actual := jax.tree.structure(rows)):
        raise ValueError(f"rows must have the cache's structure, {wanted}, got {actual}")

    def write(leaf: Any, new: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        axes = _parse_axes(leaf, len(start), batch_axis, axis)
        new = _parse_entries(jnp.asarray(new), leaf, axes[1])
        return _update("write_kv", _write_xla, implementation, axes, (leaf, new), (start,))

    return jax.tree.map(write, cache, rows)


def commit_kv(
    cache: Cache,
    start: Indices,
    path: Indices,
    count: Indices,
    *,
    axis: int = 1,
    batch_axis: int = 0,
    implementation: Implementation = None,
) -> Cache:
    """Moves slot `start + path[j]` to `start + j` for j below `count`; in place if donated.

    Everything is read before anything is written. A move is dropped if its node is negative or
    either slot is out of range. Slots from `start + count` on keep what rejected nodes wrote, so
    attention must mask them.

    Args:
        cache: an array or a pytree of arrays, with requests on `batch_axis` and slots on `axis`.
        start: integers [B], the slot of each root.
        path: integers [B, A], the accepted nodes.
        count: integers [B].
        axis: the axis of the slots.
        batch_axis: an earlier axis; 1 for a cache that is stacked over layers, `[L, B, S, ...]`.
    """
    check_implementation(implementation)
    arguments = Arguments()
    start = arguments.indices("start", start, "B")
    path = arguments.indices("path", path, "B A")
    count = arguments.indices("count", count, "B")

    def commit(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        axes = _parse_axes(leaf, len(start), batch_axis, axis)
        return _update(
            "commit_kv", _commit_xla, implementation, axes, (leaf,), (start, path, count)
        )

    return jax.tree.map(commit, cache)


def _update(
    name: str,
    xla: Callable[..., jax.Array],
    implementation: Implementation,
    axes: tuple[int, int],
    arrays: tuple[jax.Array, ...],
    indices: tuple[jax.Array, ...],
) -> jax.Array:
    """Runs an update of the cache `arrays[0]`. Axes before the requests' count as more requests."""
    (batch_axis, axis), shape, count = axes, arrays[0].shape, len(arrays)
    layers, batch = math.prod(shape[:batch_axis]), shape[batch_axis]
    indices = tuple(jnp.tile(x, (layers, 1)[: x.ndim]) if batch_axis else x for x in indices)

    def merged(update: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        rows = (x.reshape(layers * batch, *x.shape[batch_axis + 1 :]) for x in operands[:count])
        return update(*rows, *operands[count:], axis=axis - batch_axis).reshape(shape)

    xla = functools.partial(merged, xla)
    return dispatch(
        _supported(implementation, arrays[0]),
        *arrays,
        *indices,
        xla=xla,
        # The handler merges the axes itself: XLA copies a cache that is reshaped around a kernel.
        ffi=_differentiable(functools.partial(_update_ffi, name, axis=axis), xla),
        pallas=functools.partial(merged, getattr(kernels, name)),
    )


def _differentiable(kernel: Callable[..., jax.Array], xla: Callable[..., jax.Array]) -> Any:
    """`kernel`, with the derivative of the XLA code that does the same."""
    function = jax.custom_jvp(lambda *arguments: kernel(*arguments))
    function.defjvp(lambda primals, tangents: jax.jvp(xla, primals, tangents))
    return function


def _parse_axes(leaf: jax.Array, batch: int, batch_axis: int, axis: int) -> tuple[int, int]:
    batch_axis = static_int("batch_axis", batch_axis, 0)
    if leaf.ndim < batch_axis + 2 or leaf.shape[batch_axis] != batch:
        raise ValueError(
            f"cache must have B={batch} requests on axis {batch_axis} and a later axis of slots, "
            f"got shape {list(leaf.shape)}; batch_axis= says where the requests are"
        )
    axis = static_int("axis", axis, 1 - leaf.ndim, leaf.ndim - 1) % leaf.ndim
    if axis <= batch_axis:
        raise ValueError(
            f"axis must be the axis of the slots, which follows the requests' axis {batch_axis}, "
            f"got {axis}"
        )
    return batch_axis, axis


def _parse_entries(rows: jax.Array, leaf: jax.Array, axis: int) -> jax.Array:
    shape = " ".join("T" if i == axis else str(size) for i, size in enumerate(leaf.shape))
    Arguments().shape("rows", rows.shape, shape)
    both_floats = all(jnp.issubdtype(array.dtype, jnp.floating) for array in (rows, leaf))
    if rows.dtype != leaf.dtype and not both_floats:
        raise TypeError(f"rows must hold {leaf.dtype} as the cache does, got {rows.dtype}")
    return rows.astype(leaf.dtype)


def _supported(implementation: Implementation, leaf: jax.Array) -> Implementation:
    """Kernels move whole bytes, and XLA packs narrower elements."""
    if implementation == "pallas" and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise TypeError(f"implementation='pallas' needs a cache of real numbers, got {leaf.dtype}")
    if leaf.dtype == bool or jax.dtypes.itemsize_bits(leaf.dtype) >= 8:
        return implementation
    if implementation in ("ffi", "pallas"):
        raise TypeError(
            f"implementation={implementation!r} needs a cache of whole bytes, got {leaf.dtype}"
        )
    return "xla"


def _index(cache: jax.Array, slots: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    """Selects `slots` [B, T]. XLA would transpose the cache if a leading axis were a slice."""
    leading = jnp.indices((*cache.shape[:axis], 1), jnp.int32, sparse=True)[:-1]
    return *leading, jnp.expand_dims(slots, range(1, axis))


def _store(cache: jax.Array, slots: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    at = cache.at[_index(cache, slots, axis)]
    return at.set(rows, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnames="axis")
def _write_xla(cache: jax.Array, rows: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    # A sum that overflows comes out negative, and is dropped like any slot out of range.
    slots = start[:, None] + jnp.arange(rows.shape[axis], dtype=jnp.int32)[None]
    return _store(cache, slots, rows, axis)


@functools.partial(jax.jit, static_argnames="axis")
def _commit_xla(
    cache: jax.Array, start: jax.Array, path: jax.Array, count: jax.Array, axis: int
) -> jax.Array:
    if cache.size == 0:
        return cache
    step = jnp.arange(path.shape[1], dtype=jnp.int32)[None]
    sources = start[:, None] + path
    moves = (step < count[:, None]) & (path >= 0) & within(sources, cache.shape[axis])
    rows = cache.at[_index(cache, sources, axis)].get(mode="clip", wrap_negative_indices=False)
    return _store(cache, jnp.where(moves, start[:, None] + step, -1), rows, axis)


def _update_ffi(name: str, cache: jax.Array, *rest: jax.Array, axis: int) -> jax.Array:
    result = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    return native.call(name, result, cache, *rest, in_place={0: 0}, axis=np.int64(axis))
