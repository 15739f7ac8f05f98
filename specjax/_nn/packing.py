"""Packs a block's valid nodes into one sequence, so that XLA's matmuls do not run its padding."""

import jax
import jax.numpy as jnp

from specjax._util.records import record


@record
class Packing:
    """Moves arrays between a block's layout [B, T, ...] and the layout that matmuls run in.

    Attributes:
        live: bool [1, P], the packed entries that hold a node. Or [B, T], if nothing is packed.
        gather_indices: int32 [1, P]: each entry's node, as an index into the flattened block.
        scatter_indices: int32 [B, T]: each node's entry, or P for padding.
    """

    live: jax.Array
    gather_indices: jax.Array | None = None
    scatter_indices: jax.Array | None = None

    @classmethod
    def of(cls, valid: jax.Array, mean: int | None) -> "Packing":
        """For a block in which at most B times `mean` nodes are `valid` [B, T]."""
        if mean is None or mean >= valid.shape[1]:
            return cls(valid)
        total = len(valid) * mean
        ranks = jnp.cumsum(valid.ravel(), dtype=jnp.int32).reshape(valid.shape) - 1
        scatter_indices, nodes = (
            jnp.where(valid, ranks, total),
            jnp.arange(valid.size, dtype=jnp.int32),
        )
        gather_indices = (
            jnp.full(total, -1, jnp.int32).at[scatter_indices.ravel()].set(nodes, mode="drop")[None]
        )
        return cls(gather_indices >= 0, gather_indices.clip(0), scatter_indices)

    def pack(self, nodes: jax.Array) -> jax.Array:
        if self.gather_indices is None:
            return nodes
        return nodes.reshape(-1, *nodes.shape[2:]).at[self.gather_indices].get(mode="clip")

    def unpack(self, entries: jax.Array) -> jax.Array:
        if self.scatter_indices is None:
            return entries
        return entries[0].at[self.scatter_indices].get(mode="fill", fill_value=0)
