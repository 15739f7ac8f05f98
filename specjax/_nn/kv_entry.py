"""How one head's key or value is stored: as D floats, or as D int8s and then their scale.

The float32 scale takes the entry's last four bytes, so whatever moves entries moves it too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SCALE_BYTES = 4


def entry_size(head_dim: int, dtype: Any) -> int:
    return head_dim + _SCALE_BYTES * (np.dtype(dtype) == np.int8)


def head_dim_of(cache: jax.Array) -> int:
    return cache.shape[-1] - entry_size(0, cache.dtype)


def nan_fill(dtype: Any) -> float:
    """The number that, in every element, makes an entry read as NaN."""
    return -1 if np.dtype(dtype) == np.int8 else np.nan


def encode(x: jax.Array, dtype: Any) -> jax.Array:
    """Entries for `x` [..., D]. In int8, one element that is not finite makes all of them NaN."""
    return _quantize(x) if np.dtype(dtype) == np.int8 else x.astype(dtype)


@jax.custom_jvp
def _quantize(x: jax.Array) -> jax.Array:
    scale = jnp.where(jnp.isfinite(x).all(-1), jnp.abs(x).max(-1) / 127, jnp.nan)
    rounded = jnp.where(scale[..., None] > 0, jnp.round(x / scale[..., None]), 0).astype(jnp.int8)
    return jnp.concatenate([rounded, jax.lax.bitcast_convert_type(scale, jnp.int8)], -1)


@_quantize.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("no gradient flows through an int8 KV cache: load without kv_cache_dtype")


def decode(entries: jax.Array) -> jax.Array:
    """`[..., D]`, in float32 if the entries are int8."""
    if entries.dtype != np.int8:
        return entries
    scale = jax.lax.bitcast_convert_type(entries[..., -_SCALE_BYTES:], jnp.float32)
    return entries[..., :-_SCALE_BYTES].astype(jnp.float32) * scale[..., None]
