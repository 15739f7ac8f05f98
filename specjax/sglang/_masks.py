"""The three layouts in which SGLang stores a batch's N x N blocks of the attention mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import INT32, MAX_NODES, is_traced, static_int
from specjax._util.indexing import Indices, packed_bounds
from specjax._util.value_checks import wide_indices

FULL_MASK, QLEN_ONLY, QLEN_ONLY_BITPACKING = range(3)
MAX_LENGTH = MAX_MASK_SIZE = INT32.max - MAX_NODES


def parse_mask_size(
    mask_size: int | None, mode: int, batch: int, nodes: int, lengths: Indices
) -> int:
    """How many entries the mask has: `mask_size`, or by default just enough."""
    needed = batch * nodes * (-(-nodes // 32) if mode == QLEN_ONLY_BITPACKING else nodes)
    if mode == FULL_MASK and not is_traced(lengths):
        needed += nodes * int(wide_indices(lengths).sum())
    elif mode == FULL_MASK and mask_size is None:
        raise ValueError("mask_size must be given for tree_mask_mode=0 if the lengths are traced")
    if needed > MAX_MASK_SIZE:
        raise ValueError(f"tree_mask can have at most {MAX_MASK_SIZE} entries, but needs {needed}")
    return (
        needed if mask_size is None else static_int("mask_size", mask_size, needed, MAX_MASK_SIZE)
    )


def lay_out(
    blocks: jax.Array, lengths: jax.Array, mode: int, size: int, implementation: Implementation
) -> jax.Array:
    """Bool blocks [B, N, N] as a flat mask of `size` entries."""
    if mode == FULL_MASK:
        xla, ffi = (functools.partial(spread, size=size) for spread in (_spread_xla, _spread_ffi))
        return dispatch(implementation, blocks, lengths, xla=xla, ffi=ffi)
    if mode == QLEN_ONLY:
        return jnp.pad(blocks.ravel(), (0, size - blocks.size), constant_values=True)
    words = dispatch(implementation, blocks, xla=_pack_xla, ffi=_pack_ffi)
    nodes = blocks.shape[1]
    dtype = np.uint8 if nodes <= 8 else np.uint16 if nodes <= 16 else np.uint32
    return jnp.pad(words.ravel().astype(dtype), (0, size - words.size))


@functools.partial(jax.jit, static_argnames="size")
def _spread_xla(blocks: jax.Array, lengths: jax.Array, size: int) -> jax.Array:
    batch, nodes, _ = blocks.shape
    prefix = jnp.repeat(lengths.clip(0, size), nodes)
    row_starts = packed_bounds(prefix.astype(jnp.uint32) + nodes, size)[:-1]
    block_starts = row_starts + jnp.minimum(prefix, size - row_starts)
    at = block_starts[:, None] + jnp.arange(nodes, dtype=jnp.int32)[None]
    return jnp.ones(size, bool).at[at].set(blocks.reshape(batch * nodes, nodes), mode="drop")


def _spread_ffi(blocks: jax.Array, lengths: jax.Array, size: int) -> jax.Array:
    return native.call("sglang_spread_mask", jax.ShapeDtypeStruct((size,), bool), blocks, lengths)


@jax.jit
def _pack_xla(blocks: jax.Array) -> jax.Array:
    batch, nodes, _ = blocks.shape
    padded = jnp.pad(blocks, ((0, 0), (0, 0), (0, -nodes % 32)))
    bits = padded.reshape(batch, nodes, -(-nodes // 32), 32).astype(jnp.uint32)
    shifts = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, 3)
    return (bits << shifts).sum(axis=3, dtype=jnp.uint32)


def _pack_ffi(blocks: jax.Array) -> jax.Array:
    batch, nodes, _ = blocks.shape
    words = jax.ShapeDtypeStruct((batch, nodes, -(-nodes // 32)), jnp.uint32)
    return native.call("sglang_pack_mask", words, blocks)
