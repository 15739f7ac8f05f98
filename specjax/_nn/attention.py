"""One layer's tree attention: RoPE, write to the KV cache, attend. `ffi` fuses the three."""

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
    """A block's slots, tree mask and RoPE angles. Layers with the same window share it."""

    start: jax.Array  # int32 [B]
    valid: jax.Array  # bool [B, T]
    visible: jax.Array  # bool [B, T, T]
    cos: jax.Array  # float32 [B, T, D / 2], of each node's RoPE angles
    sin: jax.Array
    first: jax.Array | None = None  # int32 [B, T]: a node sees no committed slot below this


def attention(
    cache: jax.Array,
    layer: jax.Array,
    qkv: jax.Array,
    metadata: AttentionMetadata,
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

    `cache` and `table` are as in `block_table.py`. A NaN reaches only the nodes that see it, and a
    slot without a page reads as NaN. Padding writes nothing, and its output is unspecified. A
    request whose block would wrap around onto a slot that it sees writes nothing and gets NaN.
    """
    (batch, nodes, all_heads, dim), kv_heads = qkv.shape, cache.shape[3]
    heads, scale = all_heads - 2 * kv_heads, dim**-0.5 if scale is None else scale

    def xla(cache: Any, table: Any, layer: Any, qkv: Any, metadata: Any, norms: Any) -> Any:
        queries, keys, values = jnp.split(qkv, [heads, heads + kv_heads], 2)
        queries = apply_rope(rms_norm(queries, norms[0], epsilon), metadata)
        keys = apply_rope(rms_norm(keys, norms[1], epsilon), metadata)
        cache = write_cache(cache, table, page_size, layer, keys, values, metadata)
        return cache, attend(cache, table, page_size, layer, queries, metadata, scale)

    def ffi(cache: Any, table: Any, layer: Any, qkv: Any, metadata: Any, norms: Any) -> Any:
        out = jax.ShapeDtypeStruct((batch, nodes, heads, dim), jnp.float32)
        return native.call(
            "attention",
            (jax.ShapeDtypeStruct(cache.shape, cache.dtype), out),
            *(cache, qkv, metadata.cos, metadata.sin, *map(or_empty, norms)),
            *(metadata.start, metadata.valid, metadata.visible, layer),
            *(or_empty(metadata.first, np.int32), or_empty(table, np.int32)),
            in_place={0: 0},
            page_size=np.int64(0 if table is None else page_size),
            epsilon=np.float32(epsilon),
            scale=np.float32(scale),
        )

    operands = cache, table, layer, qkv, metadata, (query_norm, key_norm)
    return dispatch(implementation, *operands, xla=xla, ffi=ffi)


def apply_rope(x: jax.Array, metadata: AttentionMetadata) -> jax.Array:
    """Rotates `x` [B, T, heads, D] by each node's RoPE angles. Channel i pairs with i + D / 2."""
    low, high = jnp.split(x, 2, -1)
    cos, sin = metadata.cos[:, :, None], metadata.sin[:, :, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def write_cache(
    cache: jax.Array,
    table: jax.Array | None,
    page_size: int,
    layer: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    metadata: AttentionMetadata,
) -> jax.Array:
    """Stores node t's `keys` and `values`, each [B, T, kv_heads, D], in slot `start + t`."""
    fits = _fits(metadata, block_table.slot_count(cache, table, page_size))
    nodes = jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
    slots = block_table.slot_mapping(cache, table, page_size, metadata.start, nodes)
    at = cache.at[block_table.index(cache, layer, jnp.where(fits & metadata.valid, slots, -1))]
    entries = jnp.stack([keys, values], 1).swapaxes(2, 3)[:, None].astype(cache.dtype)
    return at.set(entries, mode="drop", wrap_negative_indices=False)


def attend(
    cache: jax.Array,
    table: jax.Array | None,
    page_size: int,
    layer: jax.Array,
    queries: jax.Array,
    metadata: AttentionMetadata,
    scale: float,
) -> jax.Array:
    """Attention of `queries` [B, T, heads, D] over a cache that already holds the block."""
    (batch, nodes, _, dim), slots = queries.shape, block_table.slot_count(cache, table, page_size)
    # Fused into the softmax, the mask's gather makes a GPU's kernel spill registers.
    mask = jax.lax.optimization_barrier(_mask(metadata, slots))
    if table is None:
        keys, values = cache[:, layer, 0], cache[:, layer, 1]
    else:
        every = jnp.arange(slots, dtype=jnp.int32)[None]
        every = block_table.slot_mapping(cache, table, page_size, jnp.zeros(batch, "int32"), every)
        at = cache.at[block_table.index(cache, layer, every)]
        gathered = at.get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
        keys, values = gathered[:, 0, 0], gathered[:, 0, 1]

    grouped = queries.astype(cache.dtype).reshape(batch, nodes, cache.shape[3], -1, dim)
    scores = _product("bthgd,bhsd->bhgts", grouped, keys)
    # A weight of zero would not stop a NaN value, so move it to the score, which the mask replaces.
    finite = jnp.isfinite(values)
    scores = jnp.where(finite.all(-1)[:, :, None, None], scores * scale, jnp.nan)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))
    out = _product("bhgts,bhsd->bthgd", weights.astype(cache.dtype), jnp.where(finite, values, 0))
    return jnp.where(_fits(metadata, slots)[..., None, None], out.reshape(queries.shape), jnp.nan)


def _product(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
    dot = functools.partial(
        jnp.einsum, axes, precision="highest", preferred_element_type=jnp.float32
    )
    if b.dtype == jnp.float32:
        return dot(a, b)
    # A CPU may not implement a batched bfloat16 dot.
    return jax.lax.platform_dependent(a, b, cpu=lambda *x: dot(*map(jnp.float32, x)), default=dot)


def _fits(metadata: AttentionMetadata, slots: int) -> jax.Array:
    """bool [B, 1]: whether the block can be written without overwriting a slot that it sees."""
    start = seen = metadata.start[:, None]
    if metadata.first is not None:
        seen = (start - metadata.first.clip(0, start)).max(1, keepdims=True)
    return (start >= 0) & (seen <= slots - metadata.visible.shape[-1])


def _mask(metadata: AttentionMetadata, slots: int) -> jax.Array:
    """bool [B, T, slots]: the slots that each node sees."""
    if metadata.first is None:
        return slot_mask(metadata.start, metadata.visible, slots)
    # The ring is counted from the block's start, so that no sum can overflow.
    start, column = metadata.start[:, None], jnp.arange(slots, dtype=jnp.int32)[None]
    behind = start - metadata.first.clip(0, start)
    farthest = behind.max(1, keepdims=True)
    node = ((column - (start - farthest)) % slots - farthest)[:, None]
    return node_mask(metadata.visible, node) & (node >= -behind[..., None])
