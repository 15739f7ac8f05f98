"""Packed bfloat16 weights in 12.25 bits each, with nothing lost.

`custom_calls/algorithms/squeeze.h` has the idea and the layout of a group.
"""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np

from specjax.ops import _native

GROUP_INPUTS = 64
GROUP_BYTES = 64 + 16 * 3 * 64


def squeeze(packed: np.ndarray, into: np.ndarray) -> bool:
    """Fills uint8 `into` [panels, groups, GROUP_BYTES]. False if the weights are too varied."""
    function = _native.library().specjax_squeeze
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
    function.restype = ctypes.c_bool
    return function(packed.ctypes.data, into.ctypes.data, into.size // GROUP_BYTES)


def columns_of(squeezed: jax.Array, columns: jax.Array) -> jax.Array:
    """bfloat16 [C, inputs], for `columns` [C] that exist."""
    groups = squeezed[columns // 32]

    def at(offsets: jax.Array) -> jax.Array:
        return jnp.take_along_axis(groups, offsets, -1, mode="clip").astype(jnp.int32)

    inputs = jnp.arange(GROUP_INPUTS, dtype=jnp.int32)[None, None]
    step, i = inputs // 2, 2 * (columns[:, None, None] % 32) + inputs % 2
    codes_at = 64 + step // 2 * 192 + i % 32 // 8 * 16 + i // 32 * 8 + i % 8
    high = at(at(codes_at) >> 4 * (step % 2) & 15)
    header = groups[:, :, None, :64].astype(jnp.int32)
    patched = (header[..., 32::2] | header[..., 33::2] << 8) == (64 * step + i)[..., None]
    patch = jnp.where(patched, header[..., 16:32], -1).max(-1)
    bits = jnp.where(patch >= 0, patch, high) << 8 | at(codes_at + 64 * (1 + step % 2))
    return bits.astype(jnp.uint16).view(jnp.bfloat16).reshape(len(columns), -1)
