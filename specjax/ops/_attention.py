"""One layer's tree attention: rotate, write the block to the cache, attend."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.ops import _native
from specjax.ops._dispatch import Implementation, dispatch
from specjax.ops._linear import or_empty, rms_norm

SLOT_AXIS = 4  # of a cache `[B, layers, 2, kv_heads, S, D]`, keys before values


class Placement(NamedTuple):
    """Where a block's nodes stand. The same for every layer."""

    start: jax.Array  # int32 [B]
    valid: jax.Array  # bool [B, T]
    visible: jax.Array  # bool [B, T, T]
    cos: jax.Array  # float32 [B, T, D / 2], of each node's rotary angles
    sin: jax.Array


def attention(
    cache: jax.Array,
    layer: jax.Array,
    qkv: jax.Array,
    placement: Placement,
    *,
    query_norm: jax.Array | None = None,
    key_norm: jax.Array | None = None,
    epsilon: float = 0.0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the cache and float32 `[B, T, heads, D]`, from `qkv` `[B, T, heads + 2 kv_heads, D]`.

    A NaN reaches only the nodes that see it. What padding gets, and writes, is unspecified. A
    request whose block does not fit its slots writes nothing and gets NaN.
    """
    return dispatch(
        implementation,
        *(cache, layer, qkv, placement, query_norm, key_norm),
        xla=functools.partial(_xla, epsilon=epsilon),
        ffi=functools.partial(_ffi, epsilon=epsilon),
    )


def _xla(
    cache: jax.Array,
    layer: jax.Array,
    qkv: jax.Array,
    placement: Placement,
    query_norm: jax.Array | None,
    key_norm: jax.Array | None,
    *,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    batch, _, _, kv_heads, slots, dim = cache.shape
    nodes = qkv.shape[1]
    queries, keys, values = jnp.split(
        qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], 2
    )
    queries = _rotate(rms_norm(queries, query_norm, epsilon), placement).astype(cache.dtype)
    keys = _rotate(rms_norm(keys, key_norm, epsilon), placement)

    start = placement.start[:, None]
    fits = (start >= 0) & (start <= slots - nodes)
    own_slots = jnp.where(fits, start + jnp.arange(nodes)[None], slots)
    rows = jnp.stack([keys, values], 2).astype(cache.dtype)
    cache = cache.at[jnp.arange(batch)[:, None], layer, :, :, own_slots].set(rows, mode="drop")
    keys, values = cache[:, layer, 0], cache[:, layer, 1]

    def product(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
        if jax.default_backend() == "cpu":  # where a batched bfloat16 dot may not be implemented
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.einsum(axes, a, b, precision="highest", preferred_element_type=jnp.float32)

    scores = product("bthgd,bhsd->bhgts", queries.reshape(batch, nodes, kv_heads, -1, dim), keys)
    # A weight of zero would not stop a NaN value, so move it to the score, which the mask replaces.
    finite = jnp.isfinite(values)
    scores = jnp.where(finite.all(-1)[:, :, None, None], scores * dim**-0.5, jnp.nan)
    mask = slot_mask(placement.start, placement.visible, slots)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))
    out = product("bhgts,bhsd->bthgd", weights.astype(cache.dtype), jnp.where(finite, values, 0))
    return cache, jnp.where(fits[..., None, None], out.reshape(queries.shape), jnp.nan)


def slot_mask(start: jax.Array, visible: jax.Array, slots: int) -> jax.Array:
    """bool `[B, T, slots]`: the slots below `start`, and from there on `visible`."""
    nodes = visible.shape[-1]
    node = (jnp.arange(slots)[None] - start[:, None])[:, None]
    seen = jnp.take_along_axis(visible, node.clip(0, nodes - 1), -1, mode="clip")
    return (node < 0) | (seen & (node < nodes))


def _rotate(x: jax.Array, placement: Placement) -> jax.Array:
    low, high = jnp.split(x, 2, -1)
    cos, sin = placement.cos[:, :, None], placement.sin[:, :, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def _ffi(
    cache: jax.Array,
    layer: jax.Array,
    qkv: jax.Array,
    placement: Placement,
    query_norm: jax.Array | None,
    key_norm: jax.Array | None,
    *,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    batch, nodes, all_heads, dim = qkv.shape
    cache, out = _native.call(
        "attention",
        [
            jax.ShapeDtypeStruct(cache.shape, cache.dtype),
            jax.ShapeDtypeStruct((batch, nodes, all_heads - 2 * cache.shape[3], dim), jnp.float32),
        ],
        *(cache, qkv, placement.cos, placement.sin, or_empty(query_norm), or_empty(key_norm)),
        *(placement.start, placement.valid, placement.visible, layer),
        in_place={0: 0},
        epsilon=np.float32(epsilon),
    )
    return cache, out
