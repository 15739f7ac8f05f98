"""A tree's mask, positions and links, from EAGLE's candidate ids or from a mask."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import Indices, first_true, ints, take, within
from specjax._util.value_checks import check_values
from specjax.ops._tree import climb, first_children, last_visible, next_siblings
from specjax.sglang import _pallas
from specjax.sglang._expand import count_candidates
from specjax.sglang._masks import MAX_LENGTH, lay_out, parse_mask_size


class TreeIndices(NamedTuple):
    """A `BuiltTree` without its mask.

    Attributes:
        positions: [B * N].
        retrive_index: [B, N].
        retrive_next_token: [B, N].
        retrive_next_sibling: [B, N].
    """

    positions: jax.Array
    retrive_index: jax.Array
    retrive_next_token: jax.Array
    retrive_next_sibling: jax.Array


class BuiltTree(NamedTuple):
    """What `build_tree_kernel_efficient` returns.

    Attributes:
        tree_mask: flat, requests and rows in order.
        positions: [B * N].
        retrive_index: [B, N], each node's index in a flat array of all B * N.
        retrive_next_token: [B, N], each node's first child.
        retrive_next_sibling: [B, N].
    """

    tree_mask: jax.Array
    positions: jax.Array
    retrive_index: jax.Array
    retrive_next_token: jax.Array
    retrive_next_sibling: jax.Array


def build_tree_kernel_efficient(
    parent_list: Indices,
    selected_index: Indices,
    verified_seq_len: Indices,
    *,
    topk: int,
    depth: int,
    draft_token_num: int,
    tree_mask_mode: int,
    mask_size: int | None = None,
    implementation: Implementation = None,
) -> BuiltTree:
    """Builds the trees that `eagle_expand` chose.

    Malformed trees are no error. A node whose parent was not selected looks like a child of the
    root in the mask, but nothing links to it; a cycle is followed for `depth` nodes.

    Args:
        parent_list: integers [B, K * (D - 1) + 1]; of any width if D is 1.
        selected_index: integers [B, N - 1]. Entry i is node i + 1.
        verified_seq_len: integers [B], the committed lengths, which do not count the root.
        tree_mask_mode: 0 for rows that span the committed text and the tree, 1 for the tree's
            N x N block alone, 2 for that block's rows as bits: uint8 up to 8 nodes, uint16 up to
            16, and beyond that ceil(N / 32) uint32 words a row.
        mask_size: the length of `tree_mask`, padded with true, or in mode 2 with zero words. Mode
            0 needs it if the lengths are traced.
    """
    topk = static_int("topk", topk, 1, MAX_NODES)
    depth = static_int("depth", depth, 1, MAX_NODES - 1)
    nodes = static_int("draft_token_num", draft_token_num, 1, MAX_NODES)
    mode = static_int("tree_mask_mode", tree_mask_mode, 0, 2)
    arguments = Arguments()
    width = topk * (depth - 1) + 1 if depth > 1 else "W"
    frontiers = arguments.indices("parent_list", parent_list, f"B {width}")
    selected = arguments.indices("selected_index", selected_index, f"B {nodes - 1}")
    lengths = arguments.indices("verified_seq_len", verified_seq_len, "B")
    check_values("selected_index", selected_index, 0, count_candidates(topk, depth) - 1)
    check_values("verified_seq_len", verified_seq_len, 0, MAX_LENGTH)
    size = parse_mask_size(mask_size, mode, len(lengths), nodes, verified_seq_len)
    blocks, *indices = dispatch(
        implementation,
        frontiers,
        selected,
        lengths,
        xla=functools.partial(_build_xla, topk=topk, depth=depth),
        ffi=functools.partial(_build_ffi, topk=topk, depth=depth),
        pallas=functools.partial(_pallas.build_tree, topk=topk, depth=depth),
    )
    return BuiltTree(lay_out(blocks, lengths, mode, size, implementation), *indices)


def reconstruct_indices_from_tree_mask(
    tree_mask: ArrayLike,
    verified_seq_len: Indices,
    *,
    draft_token_num: int,
    implementation: Implementation = None,
) -> TreeIndices:
    """What `build_tree_kernel_efficient` returns besides the mask, from a mask in mode 1.

    Only entries below the diagonal are read, and they need not form a tree.

    Args:
        tree_mask: bool [B * N * N].
        verified_seq_len: integers [B].
    """
    nodes = static_int("draft_token_num", draft_token_num, 1, MAX_NODES)
    arguments = Arguments()
    lengths = arguments.indices("verified_seq_len", verified_seq_len, "B")
    mask = arguments.flags("tree_mask", tree_mask, str(len(lengths) * nodes * nodes))
    check_values("verified_seq_len", verified_seq_len, 0, MAX_LENGTH)
    blocks = mask.reshape(len(lengths), nodes, nodes)
    return dispatch(
        implementation,
        blocks,
        lengths,
        xla=_reconstruct_xla,
        ffi=_reconstruct_ffi,
        pallas=lambda *arrays: TreeIndices(*_pallas.reconstruct(*arrays)),
    )


def _indices(
    lengths: jax.Array, depths: jax.Array, first_child: jax.Array, parents: jax.Array
) -> TreeIndices:
    lengths = lengths[:, None]
    positions = jnp.where(within(lengths, MAX_LENGTH + 1), lengths + depths, -1)
    flat_index = jnp.arange(depths.size, dtype=jnp.int32).reshape(depths.shape)
    return TreeIndices(positions.ravel(), flat_index, first_child, next_siblings(parents))


def _index_shapes(batch: int, nodes: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return ints(batch * nodes), *[ints(batch, nodes)] * 3


@functools.partial(jax.jit, static_argnames=("topk", "depth"))
def _build_xla(
    frontiers: jax.Array, selected: jax.Array, lengths: jax.Array, topk: int, depth: int
) -> tuple[jax.Array, ...]:
    parent_ids = take(frontiers, selected // topk)
    column = first_true(selected[:, None] == parent_ids[..., None])
    parents = jnp.where(selected < topk, 0, jnp.where(column >= 0, column + 1, -1))
    parents = jnp.where(within(selected, count_candidates(topk, depth)), parents, -1)
    parents = jnp.pad(parents, ((0, 0), (1, 0)), constant_values=-1)
    # Every node sees the root, even an orphan, so the walk up leaves the root out.
    seen, length, _ = climb(jnp.where(parents > 0, parents, -1), depth)
    is_root = jax.lax.broadcasted_iota(jnp.int32, parents.shape, 1) == 0
    depths = jnp.where(is_root, 0, length)
    return seen | is_root[:, None], *_indices(lengths, depths, first_children(parents), parents)


def _build_ffi(
    frontiers: jax.Array, selected: jax.Array, lengths: jax.Array, topk: int, depth: int
) -> tuple[jax.Array, ...]:
    batch, nodes = len(selected), selected.shape[1] + 1
    results = jax.ShapeDtypeStruct((batch, nodes, nodes), bool), *_index_shapes(batch, nodes)
    sizes: dict[str, Any] = {"topk": np.int32(topk), "depth": np.int32(depth)}
    return tuple(native.call("sglang_build_tree", results, frontiers, selected, lengths, **sizes))


@jax.jit
def _reconstruct_xla(blocks: jax.Array, lengths: jax.Array) -> TreeIndices:
    ancestors = jnp.tril(blocks, -1)
    depths = ancestors.sum(axis=2, dtype=jnp.int32)
    return _indices(lengths, depths, first_true(ancestors.swapaxes(1, 2)), last_visible(blocks))


def _reconstruct_ffi(blocks: jax.Array, lengths: jax.Array) -> TreeIndices:
    results = _index_shapes(*blocks.shape[:2])
    return TreeIndices(*native.call("sglang_reconstruct", results, blocks, lengths))
