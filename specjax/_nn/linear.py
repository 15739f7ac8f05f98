"""A decoder's matmul, with the norm before it and the gate or residual after it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._nn.compression import columns_of

PANEL = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """A matrix in the layout that `ops/_packing.py` gave it.

    `matrix` is `[columns, inputs]` for XLA. For the CPU kernel it is `[columns / 32, inputs / n,
    32, n]`, where n elements fill 32 bits; or uint8 `[columns / 32, groups, bytes]`, as
    `ops/_squeeze.py` describes. A gated matrix alternates gate and value columns: in two halves if
    plain, in runs of 16 if packed. `bias` is float32 `[columns]`, in the same order.

    `row_parallel_axis` names a mesh axis whose devices each hold a part of the inputs.
    """

    matrix: jax.Array
    bias: jax.Array | None
    inputs: int = dataclasses.field(metadata={"static": True})
    outputs: int = dataclasses.field(metadata={"static": True})
    gated: bool = dataclasses.field(metadata={"static": True})
    row_parallel_axis: str | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def packed(self) -> bool:
        return self.matrix.ndim > 2

    @property
    def squeezed(self) -> bool:
        return self.matrix.ndim == 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16) if self.squeezed else self.matrix.dtype

    def columns(self, index: jax.Array) -> jax.Array:
        """[C, inputs], for an `index` [C] of columns that exist."""
        if self.squeezed:
            return columns_of(self.matrix, index)
        rows = self.matrix[index // PANEL, :, index % PANEL] if self.packed else self.matrix[index]
        return rows.reshape(len(index), -1)[:, : self.inputs]


def linear(
    x: jax.Array,
    weights: Linear,
    live: jax.Array,
    *,
    norm: jax.Array | None = None,
    epsilon: float = 0.0,
    gelu: bool = False,
    residual: jax.Array | None = None,
    zero_rest: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`gate(rms_norm(x) @ weights + bias) + residual`: float32 `[..., outputs]`.

    The matmul's input is rounded to the weights' dtype; all else is float32. `ffi` spends nothing
    on rows that are not `live` and leaves anything in them, unless `zero_rest` is set. A gate is
    SiLU, or if `gelu` is set, GELU in its tanh form.
    """
    if not weights.packed:
        if implementation == "ffi":
            raise ValueError("implementation='ffi' needs weights that were packed for it")
        implementation = implementation or "xla"
    rows, axis = live.size, weights.row_parallel_axis
    if axis is not None and residual is not None:
        residual = jnp.where(jax.lax.axis_index(axis) == 0, residual, 0)
    out = dispatch(
        implementation,
        x.reshape(rows, weights.inputs),
        weights,
        live.reshape(rows),
        norm,
        None if residual is None else residual.reshape(rows, weights.outputs),
        xla=functools.partial(_xla, epsilon=epsilon, gelu=gelu, zero_rest=zero_rest),
        ffi=functools.partial(_ffi, epsilon=epsilon, gelu=gelu, zero_rest=zero_rest),
    )
    if axis is not None:
        out = jax.lax.psum(out, axis)
    return out.reshape(*live.shape, weights.outputs)


def embed(weights: Linear, tokens: jax.Array) -> jax.Array:
    """The matrix's columns for `tokens`, as float32 `[..., inputs]`."""
    index = tokens.reshape(-1).clip(0, weights.outputs - 1).astype(jnp.int32)
    if weights.squeezed:
        result = jax.ShapeDtypeStruct((len(index), weights.inputs), jnp.float32)
        rows = dispatch(
            None,
            *(weights.matrix, index),
            xla=lambda matrix, index: columns_of(matrix, index).astype(jnp.float32),
            ffi=functools.partial(native.call, "embed", result),
        )
    else:
        rows = weights.columns(index).astype(jnp.float32)
    return rows.reshape(*tokens.shape, weights.inputs)


def rms_norm(x: jax.Array, scale: jax.Array | None, epsilon: float) -> jax.Array:
    if scale is None:
        return x
    inverse_rms = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
    return x * inverse_rms * jnp.broadcast_to(scale, x.shape)


def add_normed(
    residual: jax.Array,
    x: jax.Array,
    scale: jax.Array,
    *,
    epsilon: float,
    implementation: Implementation = None,
) -> jax.Array:
    """`residual + rms_norm(x)`. Only `ffi` sums a row in the same order whatever the shape."""
    result = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return dispatch(
        implementation,
        *(residual, x, scale),
        xla=lambda residual, x, scale: residual + rms_norm(x, scale, epsilon),
        ffi=functools.partial(native.call, "add_normed", result, epsilon=np.float32(epsilon)),
    )


def _xla(
    x: jax.Array,
    weights: Linear,
    live: jax.Array,
    norm: jax.Array | None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    gelu: bool,
    zero_rest: bool,
) -> jax.Array:
    matrix = weights.matrix
    if weights.packed:
        matrix = weights.columns(jnp.arange(len(matrix) * PANEL, dtype=jnp.int32))
    out = _product(rms_norm(x, norm, epsilon), matrix)
    if weights.bias is not None:
        out += weights.bias[None]
    if weights.gated:
        runs = out.reshape(len(x), -1, 2, PANEL // 2 if weights.packed else weights.outputs)
        gates = jax.nn.gelu(runs[:, :, 0]) if gelu else jax.nn.silu(runs[:, :, 0])
        out = (gates * runs[:, :, 1]).reshape(len(x), -1)
    out = out[:, : weights.outputs]
    if residual is not None:
        out += residual
    return jnp.where(live[:, None], out, 0) if zero_rest else out


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    multiply = functools.partial(
        jnp.einsum, "mk,nk->mn", precision="highest", preferred_element_type=jnp.float32
    )
    if matrix.dtype != jnp.float16:
        return multiply(x.astype(matrix.dtype), matrix)
    # Models trained in bfloat16 have a few activations past float16's largest number.
    scale = jnp.maximum(abs(x).max(-1, keepdims=True) / 2**15, 1)
    return multiply((x / scale).astype(matrix.dtype), matrix) * scale


def _ffi(
    x: jax.Array,
    weights: Linear,
    live: jax.Array,
    norm: jax.Array | None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    gelu: bool,
    zero_rest: bool,
) -> jax.Array:
    return native.call(
        "linear",
        jax.ShapeDtypeStruct((len(x), weights.outputs), jnp.float32),
        x,
        weights.matrix,
        live,
        *map(native.or_empty, (norm, weights.bias, residual)),
        epsilon=np.float32(epsilon),
        gated=weights.gated,
        gelu=gelu,
        zero_rest=zero_rest,
    )
