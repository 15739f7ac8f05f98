"""Indexing in which -1 means none, where `jax.numpy` would wrap around or clamp."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Indices = ArrayLike | Sequence[Any]


def ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def within(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < size)


def take(values: jax.Array, index: jax.Array) -> jax.Array:
    """`values[b, index[b, j]]`, or -1 where the index is out of range."""
    if values.size == 0:
        return jnp.full_like(index, -1)
    return jnp.take_along_axis(
        values, index, axis=-1, mode="fill", fill_value=-1, wrap_negative_indices=False
    )


def select(which: jax.Array, new: Any, old: jax.Array, axis: int = 0) -> jax.Array:
    """`new`, broadcast, in the rows of `old` where `which` is true."""
    which = jax.lax.broadcast_in_dim(which, old.shape, range(axis, axis + which.ndim))
    return jnp.where(which, new, old)


def packed_bounds(lengths: jax.Array, size: int) -> jax.Array:
    """The offsets (`cu_seqlens`) of packed segments of these uint32 lengths, then their total.

    Bounds stop at `size`, however large the lengths.
    """
    limit = jnp.uint32(size)
    ends = jnp.minimum(jnp.cumsum(jnp.minimum(lengths, limit), dtype=jnp.uint32), limit)
    # The sum may wrap around, but only after it has reached the limit once.
    return jnp.pad(jax.lax.cummax(ends).astype(jnp.int32), (1, 0))


def first_true(flags: jax.Array) -> jax.Array:
    """The index of the first true entry along the last axis, or -1."""
    size = flags.shape[-1]
    index = jax.lax.broadcasted_iota(jnp.int32, flags.shape, flags.ndim - 1)
    first = jnp.where(flags, index, size).min(axis=-1, initial=size)
    return jnp.where(first < size, first, -1)


def follow(successor: jax.Array, length: int) -> jax.Array:
    """The first `length` nodes of the `successor` chain from node 0, padded with -1."""
    path = jnp.zeros_like(successor[:, :1])
    while path.shape[1] < length:
        path = jnp.concatenate([path, take(successor, path)], axis=1)
        successor = take(successor, successor)
    return path[:, :length]


def slice_row(tree: Any, row: jax.Array) -> Any:
    """A batch of one, from a pytree of arrays [B, ...]. An array [1, ...] is every row's."""
    return jax.tree.map(lambda rows: jax.lax.dynamic_slice_in_dim(rows, row, 1), tree)
