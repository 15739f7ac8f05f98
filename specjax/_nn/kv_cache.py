"""The KV cache of the built-in models: dense or paged, with or without a sliding window."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax._backends.dispatch import Implementation
from specjax._nn import block_table, kv_entry
from specjax._nn.attention import AttentionMetadata, Storage, attention, first_array, rope_metadata
from specjax._nn.attention_kernel import TILE
from specjax._nn.block_table import SLOT_AXIS
from specjax._nn.page_index import PageIndex
from specjax._nn.rope import Rope
from specjax._protocols import Block
from specjax._util.records import on_mesh, record, static

Tree = TypeVar("Tree")

RING_BLOCK = 128
"""The widest block that a ring has room for, and so the `max_block` of a model with windows."""

# Under `jit`, a model's layers share one trace.
_commit = jax.jit(block_table.commit, static_argnums=(5, 6))


@dataclasses.dataclass(frozen=True)
class Paging:
    """A pool of `pages` pages, each of which holds `page_size` slots of every layer."""

    pages: int
    page_size: int


def is_unstacked(implementation: Implementation, paging: Paging | None) -> bool:
    """Whether each layer needs a `KvCache` of its own, with its keys and values in two arrays.

    XLA's matmuls take whole arrays, so it would copy a layer out of a stack in every pass. Kernels
    read a stack in place, and commit all its layers in one call.
    """
    return implementation == "xla" and paging is None


@record
class KvCache:
    """The keys and values of the layers that share one sliding window, or have none.

    With a window, a request's slots form a ring buffer. It is longer than the window by a block, so
    a rejected draft overwrites only what no later node can see.

    Attributes:
        kv: `[B, layers, 2, kv_heads, slots, D]`; if paged, one row that is the pool. Where
            `is_unstacked`, one layer's keys and its values, each `[B, 1, 1, kv_heads, slots, D]`.
            In int8 the last axis is longer: see `kv_entry.py`.
        table: the block table, int32 [B, W]: each request's pages and then -1; None if dense.
        index: what the pool's pages hold, where prefix caching is on; else None.
        window: how many positions a node sees, its own included.
    """

    kv: Storage
    table: jax.Array | None
    index: PageIndex | None = on_mesh(shared=True)
    page_size: int = static()
    window: int | None = static()
    implementation: Implementation = static()

    @classmethod
    def empty(
        cls,
        batch: int,
        slots: int,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        implementation: Implementation,
        window: int | None = None,
        paging: Paging | None = None,
    ) -> "KvCache":
        """If paged, no request has a page until `reserve` gives it one."""
        if implementation == "xla" and jax.default_backend() == "cpu" and dtype != np.int8:
            dtype = np.float32  # to update a bfloat16 buffer, XLA may widen all of it
        if window is not None:
            slots = min(slots, window - 1 + RING_BLOCK)
        if implementation == "pallas" and paging is None:
            slots += -slots % TILE
        rows, table, page_size = batch, None, 0
        if paging is not None:
            pages, page_size = paging.pages, paging.page_size
            table = jnp.full((batch, -(-slots // page_size)), -1, jnp.int32)
            rows, slots = 1, page_size * (pages if window is None else min(pages, table.size))
        kv: Storage
        head = slots, kv_entry.entry_size(head_dim, dtype)
        if layers == 1 and is_unstacked(implementation, paging):
            kv = tuple(jnp.zeros((rows, 1, 1, kv_heads, *head), dtype) for _ in range(2))
        else:
            kv = jnp.zeros((rows, layers, 2, kv_heads, *head), dtype)
        return cls(kv, table, None, page_size, window, implementation)

    def place(self, block: Block, rope: Rope) -> AttentionMetadata:
        """What `attend` needs of a block."""
        visible, first = block.visible, None
        if self.window is not None:
            if (nodes := visible.shape[1]) > RING_BLOCK:
                raise ValueError(f"a block must have at most {RING_BLOCK} nodes here, got {nodes}")
            first = block.positions - (self.window - 1)
            visible &= block.positions[:, None] >= first[..., None]
        rotations = rope_metadata(rope, block.positions)
        return AttentionMetadata(block.start, block.valid, visible, first=first, **rotations)

    def attend(
        self, layer: jax.Array, qkv: jax.Array, metadata: AttentionMetadata, **steps: Any
    ) -> tuple["KvCache", jax.Array]:
        """`attention` for one of its layers."""
        steps.update(table=self.table, page_size=self.page_size, implementation=self.implementation)
        kv, out = attention(self.kv, layer, qkv, metadata, **steps)
        return dataclasses.replace(self, kv=kv), out

    def commit(self, start: jax.Array, path: jax.Array, count: jax.Array) -> "KvCache":
        how = self.implementation
        if self.table is None and self.window is None:
            kv = ops.commit_kv(self.kv, start, path, count, axis=SLOT_AXIS, implementation=how)
        else:
            moves = self.table, start, path, count, self.page_size, how
            kv = jax.tree.map(lambda array: _commit(array, *moves), self.kv)
        return dataclasses.replace(self, kv=kv)

    def stacked(self) -> jax.Array:
        """`[B, layers, 2, kv_heads, slots, D]`, however it is stored. It may be a copy."""
        return kv_entry.decode(jnp.concatenate(jax.tree.leaves(self.kv), 2))

    @property
    def head_dim(self) -> int:
        return kv_entry.head_dim_of(first_array(self.kv))

    @property
    def pages(self) -> int:
        return self.kv.shape[SLOT_AXIS] // self.page_size


def reserve(tree: Tree, slots: jax.Array) -> tuple[Tree, jax.Array]:
    """A target's `reserve`, for any cache that has paged `KvCache`s in it."""
    caches = filter(_is_paged, jax.tree.leaves(tree, is_leaf=_is_paged))
    longest = max(caches, key=lambda cache: (cache.table.shape[1], cache.pages))
    wanted = -(-jnp.maximum(slots, 0).astype(jnp.int32) // longest.page_size)
    index = longest.index
    table, granted = block_table.resize(
        longest.table, wanted, longest.pages, longest.implementation, index and index.eviction_order
    )
    if index is not None:
        index = index.evict(jnp.where(longest.table < 0, table, -1))

    def resize(node: Any) -> Any:
        if node is longest:
            return dataclasses.replace(node, table=table, index=index)
        if not _is_paged(node):
            return node
        # A ring takes no more pages than the longest cache does, so its own pool cannot run short.
        ring, _ = block_table.resize(
            node.table, block_table.page_counts(table), node.pages, node.implementation
        )
        return dataclasses.replace(node, table=ring)

    return jax.tree.map(resize, tree, is_leaf=_is_paged), granted


def _is_paged(node: Any) -> bool:
    return isinstance(node, KvCache) and node.table is not None
