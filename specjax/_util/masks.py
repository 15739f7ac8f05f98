"""Attention masks over the KV cache's slots, built from the tree mask of a block."""

import jax
import jax.numpy as jnp


def slot_mask(start: jax.Array, visible: jax.Array, slots: int) -> jax.Array:
    """bool `[B, T, slots]`: the slots below `start`, and from there on `visible`."""
    return node_mask(visible, (jnp.arange(slots)[None] - start[:, None])[:, None])


def node_mask(visible: jax.Array, node: jax.Array) -> jax.Array:
    """The mask over S slots, given each slot's `node` [B, 1, S]; a committed token's is < 0."""
    nodes = visible.shape[-1]
    seen = jnp.take_along_axis(visible, node.clip(0, nodes - 1), -1, mode="clip")
    return (node < 0) | (seen & (node < nodes))
