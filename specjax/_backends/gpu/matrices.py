"""Matrices in registers, laid out for the tensor cores' `mma.sync`, which every card from 8.0 has.

A product takes 16-bit floats and sums in float32. Its rows come in multiples of 64, 16 to a warp,
and its other sizes in multiples of 16. Operands reach their layouts through shared memory.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.gpu import support
from specjax._backends.gpu.lanes import LANES, Ref

ROWS = 64
DEPTH = 16
_VECTOR = 8  # the 16-bit entries of a thread's widest load


def _plgpu() -> Any:
    from jax.experimental.pallas import mosaic_gpu

    return mosaic_gpu


def _result_layout() -> Any:
    return _plgpu().Layout.MMA_ACC(jnp.bfloat16)  # the same for float16


def shared(rows: int, columns: int, dtype: Any) -> Any:
    """Shared memory for `run_scoped`. Its rows are padded, so that eight lie in different banks."""
    return _plgpu().SMEM((rows, columns + _VECTOR), dtype)


def unpadded(matrix: Ref) -> Ref:
    """The matrix in what `shared` allocated."""
    return matrix.at[:, : matrix.shape[1] - _VECTOR]


def load(matrix: Ref) -> jax.Array:
    """Neighbouring threads take neighbouring entries. The result is only good for storing."""
    width = math.gcd(math.prod(matrix.shape) // LANES, _VECTOR)
    return _plgpu().load(matrix, layout=_plgpu().Layout.WG_STRIDED(matrix.shape, vec_size=width))


def multiply_add(total: jax.Array, left: Ref, right: Ref) -> jax.Array:
    """`total + left @ right`, for matrices in shared memory."""
    plgpu = _plgpu()
    a = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(left.dtype), optimized=False)
    b = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype), optimized=False)
    if support.interpreter() is not None:  # which lacks `mma`
        return total + jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32))
    return plgpu.mma(total, a, b)


def full(shape: tuple[int, ...], value: float) -> jax.Array:
    """float32, laid out like a product, or with one axis like a product's row sums."""
    layout = _result_layout() if len(shape) == 2 else _result_layout().reduce(1)
    return _plgpu().layout_cast(jax.lax.full(shape, value, jnp.float32), layout)


def column_numbers(shape: tuple[int, int]) -> jax.Array:
    return _plgpu().broadcasted_iota(jnp.int32, shape, 1, layout=_result_layout())


def load_per_row(vector: Ref) -> jax.Array:
    """One entry for each row of a product."""
    return _plgpu().load(vector, layout=_result_layout().reduce(1), optimized=False)


def across(per_row: jax.Array, columns: int) -> jax.Array:
    """Repeats each row's entry in every column."""
    repeated = jax.lax.broadcast_in_dim(per_row, (len(per_row), columns), (0,))
    return _plgpu().layout_cast(repeated, _result_layout())


def store(to: Ref, product: jax.Array) -> None:
    """Stores what is laid out like a product, or like its row sums."""
    if hasattr(_plgpu(), "store"):
        _plgpu().store(to, product, optimized=False)
    else:  # jax 0.11, where no such store is optimized
        to[...] = product
