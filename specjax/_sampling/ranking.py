"""Argmax and top-k over the vocabulary."""

import functools

import jax
import jax.numpy as jnp

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._sampling import argmax_kernel as kernels


def argmax(
    logits: jax.Array, live: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """The lowest id of the largest logit: int32 `[...]` from `[..., V]`.

    It is -1 where `live` is false, or the logits hold a NaN or no finite value.
    """
    best = dispatch(
        implementation,
        *_flatten(logits, live),
        xla=_argmax_xla,
        ffi=_argmax_ffi,
        pallas=kernels.argmax,
    )
    return best.reshape(live.shape)


def top_k(
    logits: jax.Array, k: int, live: jax.Array, *, implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest logits and their ids, `[..., k]` each: best first, ties to the lower id.

    A NaN counts as -inf. Where `live` is false the results are -inf and -1.
    """
    values, ids = dispatch(
        implementation,
        *_flatten(logits, live),
        xla=functools.partial(_top_k_xla, k=k),
        ffi=functools.partial(_top_k_ffi, k=k),
    )
    return values.reshape(*live.shape, k), ids.reshape(*live.shape, k)


def _flatten(logits: jax.Array, live: jax.Array) -> tuple[jax.Array, jax.Array]:
    return logits.astype(jnp.float32).reshape(live.size, logits.shape[-1]), live.reshape(-1)


def _argmax_xla(logits: jax.Array, live: jax.Array) -> jax.Array:
    valid = live & jnp.isfinite(logits).any(-1) & ~jnp.isnan(logits).any(-1)
    return jnp.where(valid, jax.lax.argmax(logits, 1, jnp.int32), -1)


def _argmax_ffi(logits: jax.Array, live: jax.Array) -> jax.Array:
    return native.call("argmax", jax.ShapeDtypeStruct(live.shape, jnp.int32), logits, live)


def _top_k_xla(logits: jax.Array, live: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    # `lax.top_k` puts NaN first, and +0 before -0.
    plain = jnp.where(jnp.isnan(logits), -jnp.inf, jnp.where(logits == 0, 0, logits))
    values, ids = jax.lax.top_k(plain, k)
    return jnp.where(live[:, None], values, -jnp.inf), jnp.where(live[:, None], ids, -1)


def _top_k_ffi(logits: jax.Array, live: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    results = [jax.ShapeDtypeStruct((live.size, k), dtype) for dtype in (jnp.float32, jnp.int32)]
    values, ids = native.call("top_k", results, logits, live)
    return values, ids
