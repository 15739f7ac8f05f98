"""What kernels are made of: arrays held in registers, one entry to a lane, and loops over them.

Mosaic's vectors come in multiples of 128 lanes and have no gather, so an entry is read by a
reduction. In return a loop's state needs no memory, and so cannot race.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._util.checks import INT32
from specjax._util.indexing import within

LANES = 128
Ref = Any


def rounded(size: int) -> int:
    """The lanes of a vector that holds `size` entries."""
    return max(-(-size // LANES), 1) * LANES


def spread(vector: jax.Array) -> jax.Array:
    """Assigns entry i to thread i % 128. Mosaic needs this straight after a vector is made.

    Wider pieces would need aligned addresses.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.layout_cast(vector, plgpu.Layout.WG_STRIDED(vector.shape, vec_size=1))


def iota(size: int) -> jax.Array:
    return spread(jax.lax.iota(jnp.int32, rounded(size)))


def full(size: int, value: ArrayLike) -> jax.Array:
    return spread(jax.lax.full((rounded(size),), value, jnp.result_type(value)))


def where(flags: ArrayLike, if_true: ArrayLike, if_false: ArrayLike) -> jax.Array:
    """Use this, not `jnp.where`: Mosaic makes the result unsigned if `if_true` is no vector."""
    if shape := jnp.shape(flags):
        if_true = spread(jnp.broadcast_to(if_true, shape))
    return jnp.where(flags, if_true, if_false)


def at(vector: jax.Array, index: ArrayLike) -> jax.Array:
    """`vector[index]`, or -1 if there is no such lane."""
    index = jnp.int32(index)
    entry = where(iota(len(vector)) == index, vector, INT32.min).max()
    return where(within(index, len(vector)), entry, -1)


def put(vector: jax.Array, index: ArrayLike, value: ArrayLike) -> jax.Array:
    return where(iota(len(vector)) == index, value, vector)


def first(flags: jax.Array) -> jax.Array:
    """The lowest lane that is true, or -1."""
    lane = where(flags, iota(len(flags)), len(flags)).min()
    return where(lane < len(flags), lane, -1)


def last(flags: jax.Array) -> jax.Array:
    """The highest lane that is true, or -1."""
    return where(flags, iota(len(flags)), -1).max()


def count(flags: jax.Array) -> jax.Array:
    return where(flags, jnp.int32(1), 0).sum()


def loop(steps: ArrayLike, body: Callable[[jax.Array, Any], Any], carry: Any = None) -> Any:
    """`carry = body(i, carry)` for i below `steps`. A vector's first value must be `spread`."""
    return jax.lax.fori_loop(jnp.int32(0), jnp.maximum(steps, 0), body, carry)


def when(condition: ArrayLike, action: Callable[[], None]) -> None:
    jax.lax.cond(condition, action, lambda: None)


def each(flags: jax.Array, body: Callable[[jax.Array, Any], Any], carry: Any = None) -> Any:
    """`carry = body(lane, carry)` for each lane that is true, in order."""

    def visit(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return first(flags & (iota(len(flags)) > state[0])), body(*state)

    return jax.lax.while_loop(lambda state: state[0] >= 0, visit, (first(flags), carry))[1]


def divide(value: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """Quotient and remainder, rounding towards zero."""
    return jax.lax.div(value, jnp.int32(by)), jax.lax.rem(value, jnp.int32(by))


def overlap(start: jax.Array, count: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Of the `count` indices from `start`: how many are negative, and how many in [0, size)."""
    skipped = -start.clip(-count, 0)
    return skipped, jnp.minimum(count - skipped, size - start.clip(0, size))


def window(start: Any, size: int = LANES) -> Any:
    """The index of `size` entries from `start`. They must all be in bounds."""
    from jax.experimental import pallas as pl

    return pl.ds(start, size)


def load_window(row: Ref, start: ArrayLike, size: int = LANES) -> jax.Array:
    return spread(row[window(start, size)])


def read(row: Ref, index: ArrayLike, fill: ArrayLike = -1) -> jax.Array:
    """`row[index]`, or `fill` if that is out of bounds."""
    inside = within(jnp.int32(index), row.shape[0])
    return where(inside, _widen(row[where(inside, index, 0)]), fill)


def write(ref: Ref, index: Any, value: ArrayLike) -> None:
    ref[index] = _cast(jnp.asarray(value), ref.dtype)


def load(row: Ref, fill: ArrayLike = -1) -> jax.Array:
    """A whole row as int32 or float32 lanes, with `fill` in those after its end.

    It is one access if the row is whole vectors, and not bool; otherwise one for each entry.
    """
    (size,) = row.shape
    if size % LANES == 0 and row.dtype != bool:
        return _widen(spread(row[...]))
    blank = full(size, jnp.asarray(fill, _wide_type(row.dtype)))
    return loop(size, lambda i, vector: put(vector, i, _widen(row[i])), blank)


def store(row: Ref, vector: jax.Array) -> None:
    """Fills a whole row from the first lanes of an int32 or bool vector."""
    (size,) = row.shape
    if size == len(vector) and row.dtype != bool:
        write(row, ..., vector)
    else:
        loop(size, lambda i, _: write(row, i, at(_cast(vector, jnp.int32), i)))


def copy(to: Ref, to_start: ArrayLike, source: Ref, start: ArrayLike, size: jax.Array) -> None:
    """Copies `size` entries between rows of different arrays. Both ranges must be in bounds."""

    def copy_vector(i: jax.Array, _: None) -> None:
        offset = jnp.minimum(i * LANES, size - LANES)  # the last vector overlaps, to fit
        to[window(to_start + offset)] = load_window(source, start + offset)

    def copy_entry(i: jax.Array, _: None) -> None:
        to[to_start + i] = source[start + i]

    if min(to.shape[0], source.shape[0]) < LANES:
        loop(size, copy_entry)
    else:
        loop(where(size < LANES, size, 0), copy_entry)
        loop(where(size < LANES, 0, divide(size - 1, LANES)[0] + 1), copy_vector)


def _wide_type(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _widen(value: jax.Array) -> jax.Array:
    return _cast(value, _wide_type(value.dtype))


def _cast(value: jax.Array, dtype: Any) -> jax.Array:
    if dtype == jnp.bool_:
        return value if value.dtype == bool else value != 0
    if value.dtype == bool:
        value = where(value, jnp.int32(1), 0)
    return value.astype(dtype)
