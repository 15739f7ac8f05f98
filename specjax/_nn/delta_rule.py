"""The gated delta rule in matrix products (Yang et al., arXiv 2412.06464, section 3), for trees.

A node decays its parent's state S by `exp(g)`, then adds `outer(key, delta)` to it, where
`delta = beta * (value - key @ S)`. So its state is the committed one plus one such product for
each ancestor, all decayed, and the deltas solve a triangular system. The paper's causal mask is
here the ancestor mask. No state but the committed one is ever stored.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax._protocols import Block
from specjax._util.indexing import select

CHUNK = 64
# Larger values count as not finite: their sums could overflow, and a mask does not stop infinity.
_LARGEST_VALUE = 1e30

# A GPU's default keeps 10 bits, and the rounding would stay in the state.
_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Updates(NamedTuple):
    """What each node does to its parent's state. A fault shows only in `log_decay`, as NaN."""

    keys: jax.Array  # [B, heads, T, key_dim]
    deltas: jax.Array  # [B, heads, T, value_dim]
    log_decay: jax.Array  # [B, heads, T]


def read_tree(
    memory: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    block: Block,
) -> tuple[jax.Array, Updates]:
    """Each node's `query @ state`, [B, heads, T, value_dim], and the updates for `advance`.

    `memory` is [B, heads, key_dim, value_dim], and the other arrays are [B, heads, T, ...]. A NaN
    reaches only its node's descendants.
    """
    nodes = keys.shape[2]
    valid = jnp.isfinite(keys).all(3) & (abs(values) < _LARGEST_VALUE).all(3) & jnp.isfinite(beta)
    keys, log_decay = (
        select(valid, keys, jnp.zeros_like(keys)),
        jnp.where(valid, log_decay, jnp.nan),
    )

    chunks = -(-nodes // CHUNK)
    size = -(-nodes // chunks)

    def pad(array: jax.Array, *axes: int) -> jax.Array:
        extra = chunks * size - nodes
        return jnp.pad(array, [(0, extra * (axis in axes)) for axis in range(array.ndim)])

    probes = jnp.stack([queries, keys], 2)
    # Zeroing a new request's reads, and not its state, saves a copy of the state.
    recalled = _matmul(probes.reshape(*keys.shape[:2], 2 * nodes, -1), memory)
    recalled = select(block.start == 0, 0, recalled).reshape(*probes.shape[:4], -1)
    by_row = pad(probes, 3), pad(recalled, 3), pad(values, 2), pad(beta[..., None], 2)
    visible, columns = pad(block.visible[:, None], 2, 3), (pad(keys, 2), pad(log_decay, 2))

    def solve(deltas: jax.Array, first: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Fills in one chunk's deltas, which are zero until then."""
        probes, recalled, values, beta, ancestors = (
            jax.lax.dynamic_slice_in_dim(array, first, size, -2) for array in (*by_row, visible)
        )
        total_decay, decay = _decays(ancestors, columns[1])
        scores = _matmul(probes.reshape(*keys.shape[:2], 2 * size, -1), columns[0].mT)
        query_scores, key_scores = decay * scores[:, :, :size], decay * scores[:, :, size:]

        faulty = jnp.isnan(total_decay)
        system = jnp.where(faulty, 0, beta * key_scores)
        wanted = jnp.where(faulty, 0, beta * (values - total_decay * recalled[:, :, 1]))
        if chunks > 1:
            wanted -= _matmul(system, deltas)
        inverse = _invert_unit_lower(jax.lax.dynamic_slice_in_dim(system, first, size, 3))
        deltas = jax.lax.dynamic_update_slice_in_dim(deltas, _matmul(inverse, wanted), first, 2)
        return deltas, total_decay * recalled[:, :, 0] + _matmul(query_scores, deltas)

    deltas = jnp.zeros_like(pad(values, 2))
    if chunks == 1:
        deltas, reads = solve(deltas, 0)
    else:
        deltas, reads = jax.lax.scan(solve, deltas, size * jnp.arange(chunks, dtype=jnp.int32))
        reads = jnp.moveaxis(reads, 0, 2).reshape(deltas.shape)
    return reads[:, :, :nodes], Updates(keys, deltas[:, :, :nodes], log_decay)


def advance(memory: jax.Array, updates: Updates, path: jax.Array) -> jax.Array:
    """`memory` after the nodes in `path`, bool [B, T]: one node and its ancestors."""
    total_decay, decay = _decays(path[:, None, None], updates.log_decay)
    return total_decay * memory + _matmul(updates.keys.mT * decay, updates.deltas)


def _decays(ancestors: jax.Array, log_decay: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What is left, at R nodes, of the committed state and of each node's update.

    `ancestors` is bool [B, 1, R, T], and the results are [B, heads, R, 1] and [B, heads, R, T].
    Each sum runs back from its own node. A difference of two sums from the root would lose digits.
    """
    sums = jax.lax.cumsum(jnp.where(ancestors, log_decay[:, :, None], 0), 3, reverse=True)
    after = jnp.concatenate([sums[..., 1:], jnp.zeros_like(sums[..., :1])], 3)
    return jnp.exp(sums[..., :1]), jnp.where(ancestors, jnp.exp(after), 0)


def _invert_unit_lower(matrix: jax.Array) -> jax.Array:
    """The inverse of the identity plus the part of `matrix` [..., N, N] below the diagonal.

    Each turn joins pairs of inverted diagonal blocks. The shorter way, a product of the matrix's
    powers, loses every digit when many keys are alike.
    """
    row, column = (
        jax.lax.broadcasted_iota(jnp.int32, matrix.shape, matrix.ndim + i) for i in (-2, -1)
    )

    def lower_left(level: int) -> jax.Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0)

    inverse = (row == column).astype(matrix.dtype) - lower_left(0)
    for level in range(1, (matrix.shape[-1] - 1).bit_length()):
        inverse -= _matmul(inverse, _matmul(lower_left(level), inverse))
    return inverse
