"""One layer's tree attention: RoPE, write to the KV cache, attend. `ffi` fuses the three."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._backends.native import or_empty
from specjax._nn import attention_kernel, block_table, kv_entry
from specjax._nn.linear import rms_norm
from specjax._nn.rope import Rope
from specjax._util.masks import node_mask, slot_mask

# A cache as in `block_table.py`, or for one dense layer its two halves: the keys, and the values.
Storage = Any


class AttentionMetadata(NamedTuple):
    """A block's slots, tree mask and RoPE angles. Layers with the same window share it."""

    start: jax.Array  # int32 [B]
    valid: jax.Array  # bool [B, T]
    visible: jax.Array  # bool [B, T, T]
    cos: jax.Array  # float32 [B, T, D / 2], of each node's RoPE angles
    sin: jax.Array
    first: jax.Array | None = None  # int32 [B, T]: a node sees no committed slot below this
    query_scale: jax.Array | None = None  # float32 [B, T]; not for queries that are normed


def attention(
    cache: Storage,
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
) -> tuple[Storage, jax.Array]:
    """Returns the cache and float32 `[B, T, heads, D]`, from `qkv` `[B, T, heads + 2 kv_heads, D]`.

    `cache` and `table` are as in `block_table.py`. A NaN reaches only the nodes that see it, and a
    slot without a page reads as NaN. Padding writes nothing, and its output is unspecified. A
    request whose block would wrap around onto a slot that it sees writes nothing and gets NaN.
    Except on `ffi`, every value in `cache` must be finite, which `write_cache` sees to.
    """
    (batch, nodes, all_heads, dim), kv_heads = qkv.shape, first_array(cache).shape[3]
    heads, scale = all_heads - 2 * kv_heads, dim**-0.5 if scale is None else scale
    if metadata.query_scale is not None:
        is_query = (np.arange(all_heads) < heads)[None, None, :, None]
        qkv *= jnp.where(is_query, metadata.query_scale[..., None, None], 1)

    def in_steps(
        attend: Any, cache: Any, table: Any, layer: Any, qkv: Any, metadata: Any, norms: Any
    ) -> Any:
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
    xla, pallas = (functools.partial(in_steps, each) for each in (_attend_xla, _attend_pallas))
    return dispatch(implementation, *operands, xla=xla, ffi=ffi, pallas=pallas)


def first_array(cache: Storage) -> jax.Array:
    """An array with the cache's dtype, and its shape on every axis but that of keys and values."""
    return cache[0] if isinstance(cache, tuple) else cache


def rope_metadata(rope: Rope, positions: jax.Array) -> dict[str, Any]:
    """The fields of `AttentionMetadata` that follow from `positions` [B, T]."""
    inv_freq = np.array(rope.inv_freq, np.float32)[None, None]
    angles = positions[..., None].astype(jnp.float32) * inv_freq
    cos, sin, query_scale = jnp.cos(angles), jnp.sin(angles), None
    if rope.attention_factor != 1:
        factors = np.where(inv_freq == 0, 1, rope.attention_factor).astype(np.float32)
        cos, sin = cos * factors, sin * factors
    if rope.temperature_scale:
        periods = (positions.clip(0) // rope.temperature_period).astype(jnp.float32)
        query_scale = 1 + rope.temperature_scale * jnp.log(1 + periods)
    return {"cos": cos, "sin": sin, "query_scale": query_scale}


def apply_rope(x: jax.Array, metadata: AttentionMetadata) -> jax.Array:
    """Rotates `x` [B, T, heads, D] by each node's RoPE angles. Channel i pairs with i + D / 2."""
    low, high = jnp.split(x, 2, -1)
    cos, sin = metadata.cos[:, :, None], metadata.sin[:, :, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def write_cache(
    cache: Storage,
    table: jax.Array | None,
    page_size: int,
    layer: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    metadata: AttentionMetadata,
) -> Storage:
    """Stores node t's `keys` and `values`, each [B, T, kv_heads, D], in slot `start + t`.

    A mask hides a NaN key but not a NaN value, since 0 * NaN is NaN. So a value that is not finite
    is stored as zeros with a NaN key, and attention can read the cache as it is.
    """
    like = first_array(cache)
    keys, values = kv_entry.encode(keys, like.dtype), kv_entry.encode(values, like.dtype)
    finite = jnp.isfinite(kv_entry.decode(values)).all(-1, keepdims=True)
    keys = jnp.where(finite, keys, kv_entry.nan_fill(like.dtype))
    values = jnp.where(finite, values, 0)
    fits = _fits(metadata, block_table.slot_count(like, table, page_size))
    nodes = jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
    slots = block_table.slot_mapping(like, table, page_size, metadata.start, nodes)
    index = block_table.index(like, layer, jnp.where(fits & metadata.valid, slots, -1))

    def store(array: jax.Array, *kinds: jax.Array) -> jax.Array:
        entries = jnp.stack(kinds, 1).swapaxes(2, 3)[:, None]
        return array.at[index].set(entries, mode="drop", wrap_negative_indices=False)

    if isinstance(cache, tuple):
        return store(cache[0], keys), store(cache[1], values)
    return store(cache, keys, values)


def _attend_xla(
    cache: Storage,
    table: jax.Array | None,
    page_size: int,
    layer: jax.Array,
    queries: jax.Array,
    metadata: AttentionMetadata,
    scale: float,
) -> jax.Array:
    """Attention of `queries` [B, T, heads, D] over a cache that already holds the block."""
    keys, values = map(kv_entry.decode, _read_layer(cache, table, page_size, layer))
    (batch, kv_heads, slots, dim), nodes = keys.shape, queries.shape[1]
    # Fused into the softmax, the mask's gather makes a GPU's kernel spill registers.
    mask = jax.lax.optimization_barrier(_mask(metadata, slots))
    # With the axes in this order, neither matmul needs the cache transposed.
    grouped = queries.astype(keys.dtype).reshape(batch, nodes, kv_heads, -1, dim).swapaxes(1, 2)
    scores = _product("bhmd,bhsd->bhms", grouped.reshape(batch, kv_heads, -1, dim), keys) * scale
    by_node = scores.reshape(*grouped.shape[:-1], slots)
    weights = jax.nn.softmax(jnp.where(mask[:, None, :, None], by_node, -jnp.inf))
    out = _product("bhms,bhsd->bhmd", weights.astype(keys.dtype).reshape(scores.shape), values)
    out = out.reshape(grouped.shape).swapaxes(1, 2).reshape(queries.shape)
    return jnp.where(_fits(metadata, slots)[..., None, None], out, jnp.nan)


def _attend_pallas(
    cache: jax.Array,
    table: jax.Array | None,
    page_size: int,
    layer: jax.Array,
    queries: jax.Array,
    metadata: AttentionMetadata,
    scale: float,
) -> jax.Array:
    if not attention_kernel.can_read(cache, table, page_size):
        return _attend_xla(cache, table, page_size, layer, queries, metadata, scale)
    fits = _fits(metadata, block_table.slot_count(cache, table, page_size))
    block = metadata.start, _behind(metadata), metadata.visible, metadata.valid & fits
    out = attention_kernel.attend(cache, table, page_size, layer, queries, *block, scale)
    return jnp.where(fits[..., None, None], out, jnp.nan)


def _read_layer(
    cache: Storage, table: jax.Array | None, page_size: int, layer: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Keys and values, each [B, kv_heads, slots, D]. They are copies unless `cache` is a pair."""
    if isinstance(cache, tuple):
        return cache[0][:, 0, 0], cache[1][:, 0, 0]
    if table is None:
        return cache[:, layer, 0], cache[:, layer, 1]
    every = jnp.arange(block_table.slot_count(cache, table, page_size), dtype=jnp.int32)[None]
    every = block_table.slot_mapping(cache, table, page_size, jnp.zeros(len(table), "int32"), every)
    rows, layers, kinds, heads, slots = block_table.index(cache, layer, every)

    def gather(kind: int, without_a_page: float) -> jax.Array:
        at = cache.at[rows, layers, kinds[:, :, kind, None], heads, slots]
        return at.get(mode="fill", fill_value=without_a_page, wrap_negative_indices=False)[:, 0, 0]

    return gather(0, kv_entry.nan_fill(cache.dtype)), gather(1, 0)


def _product(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
    dot = functools.partial(
        jnp.einsum, axes, precision="highest", preferred_element_type=jnp.float32
    )
    if b.dtype == jnp.float32:
        return dot(a, b)
    # A CPU may not implement a batched bfloat16 dot.
    return jax.lax.platform_dependent(a, b, cpu=lambda *x: dot(*map(jnp.float32, x)), default=dot)


def _behind(metadata: AttentionMetadata) -> jax.Array:
    """int32 [B, T]: how many committed slots each node sees."""
    start = jnp.broadcast_to(metadata.start[:, None], metadata.valid.shape)
    return start if metadata.first is None else start - metadata.first.clip(0, start)


def _fits(metadata: AttentionMetadata, slots: int) -> jax.Array:
    """bool [B, 1]: whether the block can be written without overwriting a slot that it sees."""
    start = metadata.start[:, None]
    seen = start if metadata.first is None else _behind(metadata).max(1, keepdims=True)
    return (start >= 0) & (seen <= slots - metadata.visible.shape[-1])


def _mask(metadata: AttentionMetadata, slots: int) -> jax.Array:
    """bool [B, T, slots]: the slots that each node sees."""
    if metadata.first is None:
        return slot_mask(metadata.start, metadata.visible, slots)
    # The ring is counted from the block's start, so that no sum can overflow.
    start, column = metadata.start[:, None], jnp.arange(slots, dtype=jnp.int32)[None]
    behind = _behind(metadata)
    farthest = behind.max(1, keepdims=True)
    node = ((column - (start - farthest)) % slots - farthest)[:, None]
    return node_mask(metadata.visible, node) & (node >= -behind[..., None])
