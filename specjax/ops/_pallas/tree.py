"""One request's tree, a node to a lane. A lane past the last node has no parent."""

from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import Padded, launch, padded

Pair = tuple[jax.Array, jax.Array]


def prune(
    parents: jax.Array, valid: jax.Array, nodes: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Parents, validity and depths, after dropping the nodes not connected to the root."""
    node = lanes.iota(nodes)
    parents = lanes.where(valid & (parents < node), parents, -1)

    def adopt(parent: jax.Array, depths: jax.Array) -> jax.Array:
        depth = lanes.at(depths, parent)
        return lanes.where((parents == parent) & (depth >= 0), depth + 1, depths)

    depths = lanes.loop(nodes - 1, adopt, lanes.where(valid & (node == 0), jnp.int32(0), -1))
    return lanes.where(depths > 0, parents, -1), depths >= 0, jnp.maximum(depths, 0)


def link(parents: jax.Array, nodes: int) -> Pair:
    """Each node's lowest-numbered child, and the next node with the same parent."""
    node = lanes.iota(nodes)

    def prepend(step: jax.Array, links: Pair) -> Pair:
        child = nodes - 1 - step
        parent = lanes.at(parents, child)
        is_earlier_sibling = (parents == parent) & (parent >= 0) & (node < child)
        return lanes.put(links[0], parent, child), lanes.where(is_earlier_sibling, child, links[1])

    return lanes.loop(nodes, prepend, (lanes.full(nodes, -1),) * 2)


def climb(parents: jax.Array, node: jax.Array, limit: int) -> Pair:
    """Marks at most `limit` nodes from `node` upwards, and counts them, repeats included."""

    def rise(carry: Any) -> Any:
        node, marks, length = carry
        return lanes.at(parents, node), lanes.put(marks, node, 1), length + 1

    start = node, lanes.full(len(parents), 0), jnp.int32(0)
    _, marks, length = jax.lax.while_loop(lambda c: (c[0] >= 0) & (c[2] < limit), rise, start)
    return marks != 0, length


def store_mask(visible: Ref, parents: jax.Array) -> None:
    """Fills each node's row with its ancestors and itself."""
    nodes = visible.shape[0]
    lanes.loop(nodes, lambda node, _: lanes.store(visible.at[node], climb(parents, node, nodes)[0]))


def seen_before(visible: Ref, node: jax.Array) -> jax.Array:
    """The nodes before `node` that its row of a mask marks."""
    return (lanes.load(visible.at[node], 0) != 0) & (lanes.iota(visible.shape[0]) < node)


@jax.jit
def build_tree(parents: jax.Array, valid: jax.Array) -> tuple[jax.Array, ...]:
    batch, nodes = parents.shape

    def build_tree(b: jax.Array, parents: Ref, valid: Ref, fields: Ref, visible: Ref) -> None:
        tree = prune(lanes.load(parents.at[b]), lanes.load(valid.at[b], 0) != 0, nodes)
        for field, vector in zip(fields, (*tree, *link(tree[0], nodes)), strict=True):
            lanes.store(field.at[b], vector)
        store_mask(visible.at[b], tree[0])

    index, flag = Padded((batch, nodes)), Padded((batch, nodes), bool)
    outputs = (index, flag, index, index, index), Padded((batch, nodes, nodes), bool)
    fields, visible = launch(build_tree, batch, (padded(parents), padded(valid, False)), outputs)
    return *fields, visible


@jax.jit
def parents_from_mask(visible: jax.Array) -> jax.Array:
    batch, nodes, _ = visible.shape

    def parents_from_mask(b: jax.Array, visible: Ref, parents: Ref) -> None:
        def find(node: jax.Array, found: jax.Array) -> jax.Array:
            return lanes.put(found, node, lanes.last(seen_before(visible.at[b], node)))

        lanes.store(parents.at[b], lanes.loop(nodes, find, lanes.full(nodes, -1)))

    return launch(parents_from_mask, batch, (padded(visible, False),), (Padded((batch, nodes)),))[0]
