"""Attention masks over a cache's slots, from a block's mask over its own nodes."""

import jax
import jax.numpy as jnp


def slot_mask(start: jax.Array, visible: jax.Array, slots: int) -> jax.Array:
    """bool `[B, T, slots]`: the slots below `start`, and from there on `visible`."""
    return node_mask(visible, (jnp.arange(slots)[None] - start[:, None])[:, None])


def node_mask(visible: jax.Array, node: jax.Array) -> jax.Array:
    """For the `node` [B, 1, S] that each slot holds, negative if it was committed."""
    nodes = visible.shape[-1]
    seen = jnp.take_along_axis(visible, node.clip(0, nodes - 1), -1, mode="clip")
    return (node < 0) | (seen & (node < nodes))
