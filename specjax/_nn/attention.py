"""One layer's tree attention: rotate, write the block to the cache, attend."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._backends.native import or_empty
from specjax._nn import block_table
from specjax._nn.linear import rms_norm
from specjax._util.masks import node_mask, slot_mask


class AttentionMetadata(NamedTuple):
    """Where a block's nodes stand. The same for all layers that look back equally far."""

    start: jax.Array  # int32 [B]
    valid: jax.Array  # bool [B, T]
    visible: jax.Array  # bool [B, T, T]
    cos: jax.Array  # float32 [B, T, D / 2], of each node's rotary angles
    sin: jax.Array
    first: jax.Array | None = None  # int32 [B, T]: a node sees no committed slot below this


def attention(
    cache: jax.Array,
    layer: jax.Array,
    qkv: jax.Array,
    placement: AttentionMetadata,
    *,
    table: jax.Array | None = None,
    page_size: int = 0,
    query_norm: jax.Array | None = None,
    key_norm: jax.Array | None = None,
    epsilon: float = 0.0,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the cache and float32 `[B, T, heads, D]`, from `qkv` `[B, T, heads + 2 kv_heads, D]`.

    `cache` and `table` are as in `_pages.py`. A NaN reaches only the nodes that see it, and a slot
    without a page counts as one. Padding writes nothing, and what it gets is unspecified. A request
    whose block would wrap around onto a slot that it sees writes nothing and gets NaN.
    """
    scale = qkv.shape[-1] ** -0.5 if scale is None else scale
    settings: dict[str, Any] = {"page_size": page_size, "epsilon": epsilon, "scale": scale}
    return dispatch(
        implementation,
        *(cache, table, layer, qkv, placement, query_norm, key_norm),
        xla=functools.partial(_xla, **settings),
        ffi=functools.partial(_ffi, **settings),
    )


def _xla(
    cache: jax.Array,
    table: jax.Array | None,
    layer: jax.Array,
    qkv: jax.Array,
    placement: AttentionMetadata,
    query_norm: jax.Array | None,
    key_norm: jax.Array | None,
    *,
    page_size: int,
    epsilon: float,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    (batch, nodes, all_heads, dim), kv_heads = qkv.shape, cache.shape[3]
    queries, keys, values = jnp.split(qkv, [all_heads - 2 * kv_heads, all_heads - kv_heads], 2)
    queries = rotate(rms_norm(queries, query_norm, epsilon), placement).astype(cache.dtype)
    keys = rotate(rms_norm(keys, key_norm, epsilon), placement)

    slots = block_table.period(cache, table, page_size)
    locate = functools.partial(block_table.locate, cache, table, page_size)
    mask, fits = _reach(placement, slots)
    # Fused into the softmax, the mask's gather makes a GPU's kernel spill registers.
    mask = jax.lax.optimization_barrier(mask)
    own = locate(placement.start, jnp.arange(nodes, dtype=jnp.int32)[None])
    at = cache.at[block_table.index(cache, layer, jnp.where(fits & placement.valid, own, -1))]
    rows = jnp.stack([keys, values], 1).swapaxes(2, 3)[:, None].astype(cache.dtype)
    cache = at.set(rows, mode="drop", wrap_negative_indices=False)
    if table is None:
        keys, values = cache[:, layer, 0], cache[:, layer, 1]
    else:
        every = locate(jnp.zeros(batch, jnp.int32), jnp.arange(slots, dtype=jnp.int32)[None])
        at = cache.at[block_table.index(cache, layer, every)]
        held = at.get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
        keys, values = held[:, 0, 0], held[:, 0, 1]

    scores = _product("bthgd,bhsd->bhgts", queries.reshape(batch, nodes, kv_heads, -1, dim), keys)
    # A weight of zero would not stop a NaN value, so move it to the score, which the mask replaces.
    finite = jnp.isfinite(values)
    scores = jnp.where(finite.all(-1)[:, :, None, None], scores * scale, jnp.nan)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))
    out = _product("bhgts,bhsd->bthgd", weights.astype(cache.dtype), jnp.where(finite, values, 0))
    return cache, jnp.where(fits[..., None, None], out.reshape(queries.shape), jnp.nan)


def _product(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
    dot = functools.partial(
        jnp.einsum, axes, precision="highest", preferred_element_type=jnp.float32
    )

    def widened(a: jax.Array, b: jax.Array) -> jax.Array:
        return dot(a.astype(jnp.float32), b.astype(jnp.float32))

    if b.dtype == jnp.float32:
        return dot(a, b)
    # A CPU may not implement a batched bfloat16 dot.
    return jax.lax.platform_dependent(a, b, cpu=widened, default=dot)


def _reach(placement: AttentionMetadata, slots: int) -> tuple[jax.Array, jax.Array]:
    """bool [B, T, slots], what each node sees; and bool [B, 1], whether the block fits."""
    start, visible = placement.start[:, None], placement.visible
    room = slots - visible.shape[-1]
    if placement.first is None:
        return slot_mask(placement.start, visible, slots), (start >= 0) & (start <= room)
    # The ring is counted from the block's start, so that no sum can overflow.
    behind = start - placement.first.clip(0, start)
    farthest = behind.max(1, keepdims=True)
    column = jnp.arange(slots, dtype=jnp.int32)[None]
    node = ((column - (start - farthest)) % slots - farthest)[:, None]
    return node_mask(visible, node) & (node >= -behind[..., None]), (start >= 0) & (
        farthest <= room
    )


def rotate(x: jax.Array, placement: AttentionMetadata) -> jax.Array:
    """Turns `x` [B, T, heads, D] by each node's angles. Channel i pairs with i + D / 2."""
    low, high = jnp.split(x, 2, -1)
    cos, sin = placement.cos[:, :, None], placement.sin[:, :, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def _ffi(
    cache: jax.Array,
    table: jax.Array | None,
    layer: jax.Array,
    qkv: jax.Array,
    placement: AttentionMetadata,
    query_norm: jax.Array | None,
    key_norm: jax.Array | None,
    *,
    page_size: int,
    epsilon: float,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    batch, nodes, all_heads, dim = qkv.shape
    cache, out = native.call(
        "attention",
        [
            jax.ShapeDtypeStruct(cache.shape, cache.dtype),
            jax.ShapeDtypeStruct((batch, nodes, all_heads - 2 * cache.shape[3], dim), jnp.float32),
        ],
        *(cache, qkv, placement.cos, placement.sin, or_empty(query_norm), or_empty(key_norm)),
        *(placement.start, placement.valid, placement.visible, layer),
        *(or_empty(placement.first, np.int32), or_empty(table, np.int32)),
        in_place={0: 0},
        page_size=np.int64(0 if table is None else page_size),
        epsilon=np.float32(epsilon),
        scale=np.float32(scale),
    )
    return cache, out
