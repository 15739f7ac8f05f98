"""A decoder's matmul, with the norm before it and the gate or residual after it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._nn.formats import FORMATS
from specjax._nn.formats.panels import PANEL
from specjax._nn.formats.quantized import Quantized
from specjax._util.records import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """A matrix in one of the `FORMATS`, and its float32 bias, in the same order of columns.

    A gated matrix has a gate and a value column for each output. `row_parallel_axis` names a mesh
    axis whose devices each hold a part of the inputs.
    """

    matrix: jax.Array
    bias: jax.Array | None
    inputs: int = static()
    outputs: int = static()
    gated: bool = static()
    row_parallel_axis: str | None = static(default=None)
    format: str = static(default="plain")

    @property
    def packed(self) -> bool:
        return FORMATS[self.format].PACKED

    @property
    def quantized(self) -> bool:
        return isinstance(FORMATS[self.format], Quantized)

    @property
    def dtype(self) -> np.dtype:
        return FORMATS[self.format].DTYPE or self.matrix.dtype

    def columns(self, index: jax.Array) -> jax.Array:
        """[C, inputs], for an `index` [C] of columns that exist."""
        return FORMATS[self.format].columns(self.matrix, index)[:, : self.inputs]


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

    The matmul's input is rounded to the weights' dtype; all else is float32. For quantized weights
    `ffi` rounds it to int8 instead, with a scale for every 32 inputs of a token. `ffi` spends
    nothing on tokens that are not `live` and leaves anything in them, unless `zero_rest` is set. A
    gate is SiLU, or if `gelu` is set, GELU in its tanh form.
    """
    if not weights.packed:
        if implementation == "ffi":
            raise ValueError("implementation='ffi' needs weights that were packed for it")
        implementation = implementation or "xla"
    count, axis = live.size, weights.row_parallel_axis
    if axis is not None and residual is not None:
        residual = jnp.where(jax.lax.axis_index(axis) == 0, residual, 0)

    def xla(x: jax.Array, weights: Linear, live: jax.Array, norm: Any, residual: Any) -> jax.Array:
        out = _project(rms_norm(x, norm, epsilon), weights, gelu)
        out = out if residual is None else out + residual
        return jnp.where(live[:, None], out, 0) if zero_rest else out

    def ffi(x: jax.Array, weights: Linear, live: jax.Array, norm: Any, residual: Any) -> jax.Array:
        result = jax.ShapeDtypeStruct((count, weights.outputs), jnp.float32)
        operands = x, weights.matrix, live, *map(native.or_empty, (norm, weights.bias, residual))
        options: dict[str, Any] = {"format": weights.format, "epsilon": np.float32(epsilon)}
        options |= {"gated": weights.gated, "gelu": gelu, "zero_rest": zero_rest}
        return native.call("linear", result, *operands, **options)

    x = x.reshape(count, weights.inputs)
    residual = None if residual is None else residual.reshape(count, weights.outputs)
    out = dispatch(implementation, x, weights, live.ravel(), norm, residual, xla=xla, ffi=ffi)
    if axis is not None:
        out = jax.lax.psum(out, axis)
    return out.reshape(*live.shape, weights.outputs)


def embed(weights: Linear, tokens: jax.Array) -> jax.Array:
    """The matrix's columns for `tokens`, as float32 `[..., inputs]`."""
    index = tokens.reshape(-1).clip(0, weights.outputs - 1).astype(jnp.int32)
    result = jax.ShapeDtypeStruct((len(index), weights.inputs), jnp.float32)

    def xla(weights: Linear, index: jax.Array) -> jax.Array:
        return weights.columns(index).astype(jnp.float32)

    def ffi(weights: Linear, index: jax.Array) -> jax.Array:
        return native.call("embed", result, weights.matrix, index, format=weights.format)

    implementation: Implementation = None if FORMATS[weights.format].EMBED_KERNEL else "xla"
    out = dispatch(implementation, weights, index, xla=xla, ffi=ffi)
    return out.reshape(*tokens.shape, weights.inputs)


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
    """`residual + rms_norm(x)`. Only `ffi` sums a token in the same order whatever the shape."""
    result = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return dispatch(
        implementation,
        *(residual, x, scale),
        xla=lambda residual, x, scale: residual + rms_norm(x, scale, epsilon),
        ffi=functools.partial(native.call, "add_normed", result, epsilon=np.float32(epsilon)),
    )


def _project(x: jax.Array, weights: Linear, gelu: bool) -> jax.Array:
    matrix, layout = weights.matrix, FORMATS[weights.format]
    if isinstance(layout, Quantized):
        out = jnp.concatenate([_product(x, part) for part in layout.dense_parts(matrix, x)], 1)
    elif layout.PANEL_ORDER:
        out = _product(x, weights.columns(jnp.arange(len(matrix) * PANEL, dtype=jnp.int32)))
    else:
        out = _product(x, matrix)
    if weights.bias is not None:
        out += weights.bias[None]
    if weights.gated:
        runs = out.reshape(len(x), -1, 2, PANEL // 2 if layout.PANEL_ORDER else weights.outputs)
        gates = jax.nn.gelu(runs[:, :, 0]) if gelu else jax.nn.silu(runs[:, :, 0])
        out = (gates * runs[:, :, 1]).reshape(len(x), -1)
    return out[:, : weights.outputs]


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    multiply = functools.partial(
        jnp.einsum, "mk,nk->mn", precision="highest", preferred_element_type=jnp.float32
    )
    if matrix.dtype != jnp.float16:
        return multiply(x.astype(matrix.dtype), matrix)
    # Models trained in bfloat16 have a few activations past float16's largest number.
    scale = jnp.maximum(abs(x).max(-1, keepdims=True) / 2**15, 1)
    return multiply((x / scale).astype(matrix.dtype), matrix) * scale
