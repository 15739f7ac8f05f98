"""Teacher forcing: what a head would draft at many positions of a known text.

It runs the head's own code. Only the cache is replaced, by one that takes any mask.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax._nn.attention import AttentionMetadata, apply_rope
from specjax._nn.kv_cache import KvCache
from specjax._nn.linear import rms_norm
from specjax._protocols import Block
from specjax._util.records import record
from specjax.drafters._dflash import DFlash
from specjax.drafters._head import Caches, Head
from specjax.drafters._stepwise import Stepwise


@record
class _TrainingCache(KvCache):
    """Appends each block. A block's `visible` has a column for every node so far."""

    def attend(
        self, layer: jax.Array, qkv: jax.Array, metadata: AttentionMetadata, **steps: Any
    ) -> tuple["_TrainingCache", jax.Array]:
        def norm_and_rotate(x: jax.Array, norm: str) -> jax.Array:
            return apply_rope(rms_norm(x, steps.get(norm), steps["epsilon"]), metadata)

        kv_heads, every = self.kv.shape[3], qkv.shape[2]
        queries, keys, values = jnp.split(qkv, [every - 2 * kv_heads, every - kv_heads], 2)
        new = jnp.stack([norm_and_rotate(keys, "key_norm"), values], 1).swapaxes(2, 3)[:, None]
        kv = jnp.concatenate([self.kv, new], 4)
        attended = jax.nn.dot_product_attention(
            norm_and_rotate(queries, "query_norm"),
            kv[:, 0, 0].swapaxes(1, 2),
            kv[:, 0, 1].swapaxes(1, 2),
            mask=metadata.visible[:, None],
        )
        return dataclasses.replace(self, kv=kv), attended


def unroll_steps(head: Stepwise, features: jax.Array, text: jax.Array, depth: int) -> jax.Array:
    """Logits [B, T - depth, depth, D], from `features` [B, T, taps, H] of `text` [B, T + 1].

    Entry [t, k] is for token t + 2 + k, with the target's states known up to t.
    """
    count = features.shape[1] - depth
    position, live = jnp.arange(count, dtype=jnp.int32), jnp.ones((len(text), count), bool)
    states, caches = (
        head._encode_features(features[:, :count], live),
        _empty_training_caches(head, len(text)),
    )
    visible, logits = jnp.tri(count, dtype=bool), []
    for step in range(depth):
        block = _block(text[:, 1 + step :][:, :count], position + step, visible)
        states, caches = head._step(states, block.tokens, live, caches, block)
        logits.append(head.stack.logits(states, live))
        visible = jnp.concatenate([visible, jnp.eye(count, dtype=bool)], 1)
    return jnp.stack(logits, 2)


def unroll_blocks(
    head: DFlash, features: jax.Array, text: jax.Array, positions: jax.Array
) -> jax.Array:
    """Like `unroll_steps`, at `positions` [R] only: [B, R, block_size - 1, D]."""
    (batch, count), size = features.shape[:2], head.block_size
    position = jnp.arange(count, dtype=jnp.int32)
    known = _block(text[:, :count], position, jnp.tri(count, dtype=bool))
    caches = head._write_context(features, _empty_training_caches(head, batch), known)

    chain, level = jnp.divmod(jnp.arange(len(positions) * size, dtype=jnp.int32), size)
    root = positions[chain] + 1
    tokens = jnp.where(level[None] == 0, text[:, root], head.mask_token)
    earlier = (chain[None] == chain[:, None]) & (level[None] <= level[:, None])
    visible = jnp.concatenate([position[None] < root[:, None], earlier], 1)
    states, _ = head._run_masks(caches, _block(tokens, root + level, visible))
    states = states.reshape(batch, len(positions), size, -1)[:, :, 1:]
    return head._logits(states, jnp.ones(states.shape[:3], bool))


def _empty_training_caches(head: Head, batch: int) -> Caches:
    caches = head.stack.empty_caches(batch, 0)
    return tuple(_TrainingCache(**vars(cache) | {"kv": cache.stacked()}) for cache in caches)


def _block(tokens: jax.Array, positions: jax.Array, visible: jax.Array) -> Block:
    zeros = jnp.zeros_like(tokens)
    return Block(
        *(tokens, zeros[:, 0], zeros + positions[None], zeros - 1, zeros == 0),
        jnp.broadcast_to(visible, (len(tokens), *visible.shape)),
    )
