"""Random trees and accepted paths, in batches that mix every kind of each."""

import jax
import numpy as np

from specjax import Block

_from_tree = jax.jit(Block.from_tree)


def random_trees(rng, tokens, start):
    """A block of NumPy arrays: chains, stars, binary and random trees, some with holes or empty."""
    batch, nodes = tokens.shape
    node = np.arange(nodes)
    shapes = np.array(
        [node - 1, 0 * node, (node - 1) // 2, rng.random(nodes) * node, rng.random(nodes) * node]
    )
    parents = shapes[rng.integers(0, len(shapes), batch)].astype(np.int32)
    valid = rng.random((batch, nodes)) >= rng.choice([0, 0, 0.15], (batch, 1))
    return jax.device_get(_from_tree(tokens, parents, start.astype(np.int32), valid))


def random_paths(rng, block):
    """`path` [B, T] and `count` [B], which accept the deepest node, any node, or none."""
    path = np.full(block.valid.shape, -1, np.int32)
    for b, valid in enumerate(block.valid):
        kind = rng.integers(5)
        if kind and valid.any():
            last = block.depths[b].argmax() if kind == 1 else rng.choice(np.flatnonzero(valid))
            nodes = np.flatnonzero(block.visible[b, last])
            path[b, : len(nodes)] = nodes
    return path, (path >= 0).sum(1, dtype=np.int32)
