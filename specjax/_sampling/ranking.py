"""Argmax and top-k over the vocabulary."""

import functools
import math

import jax
import jax.numpy as jnp

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._backends.gpu.lanes import LANES
from specjax._sampling import argmax_kernel, top_k_kernel
from specjax._util.indexing import take

_MAX_UNSORTED_K = 16  # for a larger k, XLA's top-k on a GPU may sort the whole row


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
        pallas=argmax_kernel.argmax,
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
        # XLA sorts a row that is shorter than one vector in a single launch.
        pallas=functools.partial(top_k_kernel.top_k, k=k) if logits.shape[-1] >= LANES else None,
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
    if _MAX_UNSORTED_K < k <= logits.shape[1] // 16:
        values, ids = jax.lax.platform_dependent(
            cpu=lambda: tuple(jax.lax.top_k(plain, k)), default=lambda: _top_k_by_groups(plain, k)
        )
    else:
        values, ids = jax.lax.top_k(plain, k)
    return jnp.where(live[:, None], values, -jnp.inf), jnp.where(live[:, None], ids, -1)


def _top_k_by_groups(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` with two short sorts: the k best lie in the k groups with the largest maxima."""
    rows, size = logits.shape
    width = math.isqrt(size // k)
    padded = jnp.pad(logits, [(0, 0), (0, -size % width)], constant_values=-jnp.inf)
    groups = padded.reshape(rows, -(-size // width), width)
    chosen = jax.lax.top_k(groups.max(-1), k)[1].sort()  # in the order of the ids, for ties
    members = jnp.take_along_axis(groups, chosen[..., None], 1, mode="clip")
    values, places = jax.lax.top_k(members.reshape(rows, k * width), k)
    return values, take(chosen, places // width) * width + places % width


def _top_k_ffi(logits: jax.Array, live: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    results = [jax.ShapeDtypeStruct((live.size, k), dtype) for dtype in (jnp.float32, jnp.int32)]
    values, ids = native.call("top_k", results, logits, live)
    return values, ids
