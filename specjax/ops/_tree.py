"""From parent pointers to links, depths and the attention mask."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import MAX_NODES, Arguments
from specjax._util.indexing import Indices, first_true, ints
from specjax.ops._pallas import tree as kernels


class Tree(NamedTuple):
    """A batch of draft trees. Node 0 is the root, and -1 means none.

    Attributes:
        parents: int32 [B, N], each below its own index.
        valid: bool [B, N].
        depths: int32 [B, N], 0 at the root.
        first_child: int32 [B, N], the lowest-numbered child.
        next_sibling: int32 [B, N], the next node with the same parent.
        visible: bool [B, N, N]; row v marks v's ancestors and v itself.
    """

    parents: jax.Array
    valid: jax.Array
    depths: jax.Array
    first_child: jax.Array
    next_sibling: jax.Array
    visible: jax.Array


def build_tree(
    parents: Indices, valid: ArrayLike | None = None, *, implementation: Implementation = None
) -> Tree:
    """Derives a tree from its parent pointers, dropping nodes not connected to the root.

    A node is kept if it is valid, its parent comes before it, and its parent is kept. A dropped
    node has no parent, no links and depth 0, and sees only itself, so no mask row is empty.

    Args:
        parents: integers [B, N]. The root's entry is ignored.
        valid: bool [B, N]; by default every node is.
    """
    arguments = Arguments()
    parents = arguments.indices("parents", parents, "B N")
    check_nodes("parents", parents.shape[1])
    if valid is None:
        valid = jnp.ones(parents.shape, bool)
    valid = arguments.flags("valid", valid, "B N")
    return dispatch(
        implementation,
        parents,
        valid,
        xla=_build_tree_xla,
        ffi=_build_tree_ffi,
        pallas=lambda *arrays: Tree(*kernels.build_tree(*arrays)),
    )


def parents_from_mask(visible: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """The parents, int32 [B, N], of the trees that a mask describes: `Tree.visible` in reverse.

    A node's parent is the last node before it that it sees, or -1. The rest of the row is not
    checked, so any mask gives parents that `build_tree` takes.

    Args:
        visible: bool [B, N, N].
    """
    visible = Arguments().flags("visible", visible, "B N N")
    check_nodes("visible", visible.shape[1])
    return dispatch(
        implementation,
        visible,
        xla=last_visible,
        ffi=_parents_from_mask_ffi,
        pallas=kernels.parents_from_mask,
    )


def check_nodes(name: str, nodes: int) -> None:
    if not 1 <= nodes <= MAX_NODES:
        raise ValueError(f"{name} must have from 1 to {MAX_NODES} nodes, got {nodes}")


class Climb(NamedTuple):
    """For each node, a walk towards the root that begins with the node itself."""

    seen: jax.Array  # bool [B, N, N]
    length: jax.Array  # int32 [B, N], repeats included
    beyond: jax.Array  # int32 [B, N]: the node that would come next, or -1


def climb(parents: jax.Array, limit: int) -> Climb:
    """Follows `parents` (-1 or a node) for at most `limit` nodes, in log(limit) steps."""
    batch, nodes = parents.shape

    def join(first: Climb, then: Climb) -> Climb:
        at = jnp.arange(batch, dtype=jnp.int32)[:, None], jnp.maximum(first.beyond, 0)
        goes_on = first.beyond >= 0
        return Climb(
            first.seen | (goes_on[..., None] & then.seen[at]),
            first.length + jnp.where(goes_on, then.length[at], 0),
            jnp.where(goes_on, then.beyond[at], -1),
        )

    itself = jnp.broadcast_to(jnp.eye(nodes, dtype=bool), (batch, nodes, nodes))
    total = one = Climb(itself, jnp.ones_like(parents), parents)
    for bit in f"{limit:b}"[1:]:
        total = join(total, total)
        if bit == "1":
            total = join(total, one)
    return total


def first_children(parents: jax.Array) -> jax.Array:
    node = jnp.arange(parents.shape[1], dtype=jnp.int32)
    return first_true(parents[:, None, :] == node[None, :, None])


def next_siblings(parents: jax.Array) -> jax.Array:
    node = jnp.arange(parents.shape[1], dtype=jnp.int32)
    same_parent = (parents[:, None, :] == parents[:, :, None]) & (parents[:, :, None] >= 0)
    return first_true(same_parent & (node[None, None] > node[None, :, None]))


@jax.jit
def _build_tree_xla(parents: jax.Array, valid: jax.Array) -> Tree:
    nodes = parents.shape[1]
    node = jnp.arange(nodes, dtype=jnp.int32)
    parents = jnp.where(valid & (parents >= 0) & (parents < node[None]), parents, -1)
    seen, length, _ = climb(parents, 1 << (nodes - 1).bit_length())
    valid = seen[:, :, 0] & valid[:, :1]
    parents = jnp.where(valid, parents, -1)
    return Tree(
        parents,
        valid,
        jnp.where(valid, length - 1, 0),
        first_children(parents),
        next_siblings(parents),
        jnp.where(valid[..., None], seen, jnp.eye(nodes, dtype=bool)[None]),
    )


def _build_tree_ffi(parents: jax.Array, valid: jax.Array) -> Tree:
    batch, nodes = parents.shape
    index = ints(batch, nodes)
    flag = jax.ShapeDtypeStruct((batch, nodes), bool)
    mask = jax.ShapeDtypeStruct((batch, nodes, nodes), bool)
    results = index, flag, index, index, index, mask
    return Tree(*native.call("build_tree", results, parents, valid))


@jax.jit
def last_visible(visible: jax.Array) -> jax.Array:
    column = jax.lax.broadcasted_iota(jnp.int32, visible.shape, 2)
    return jnp.where(jnp.tril(visible, -1), column, -1).max(axis=2)


def _parents_from_mask_ffi(visible: jax.Array) -> jax.Array:
    return native.call("parents_from_mask", ints(*visible.shape[:2]), visible)
