"""From a proposal to a block, in one kernel."""

import jax
import jax.numpy as jnp

from specjax._backends.dispatch import check_implementation
from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import launch
from specjax._protocols import Block, Proposal
from specjax._round.kernels.refs import fields, one_request
from specjax._round.stopping import tokens_left
from specjax._state.state import State
from specjax._util.indexing import ints, within
from specjax.ops._pallas.tree import prune

# Bools are stored one at a time, so several programs share a large tree's mask.
_NODES_PER_PROGRAM = 8


def build_block(state: State, proposal: Proposal) -> Block:
    """Each program validates one request's whole tree in registers, and writes a few nodes."""
    check_implementation(state.implementation)
    batch, nodes = proposal.tokens.shape
    parts = -(-nodes // _NODES_PER_PROGRAM)

    def build_block(program: jax.Array, refs: Ref, block: Ref) -> None:
        b, part = lanes.divide(program, parts)
        tree, first, start = _validate(state, b, refs), part * _NODES_PER_PROGRAM, refs["start"][b]
        lanes.when(first == 0, lambda: lanes.write(block.start, b, start))
        lanes.loop(
            jnp.minimum(nodes - first, _NODES_PER_PROGRAM),
            lambda i, _: _write_node(block, b, first + i, start, *tree),
        )

    inputs = fields(state, "status", "lengths", "text") | {"start": state.progress.committed}
    inputs |= fields(state.requests, "prompt_lengths", "budgets")
    inputs |= fields(proposal, "tokens", "parents", "valid")
    valid, visible = (jax.ShapeDtypeStruct((batch,) + (nodes,) * rank, bool) for rank in (1, 2))
    each = ints(batch, nodes)
    shapes: Ref = each, ints(batch), each, each, valid, visible
    return launch(build_block, batch * parts, (inputs,), (Block(*shapes),))[0]


def _validate(state: State, b: jax.Array, refs: Ref) -> tuple[jax.Array, ...]:
    """Tokens, parents and depths, a node to a lane. A dropped node has depth -1."""
    request, nodes = one_request(state, b, refs), refs["tokens"].shape[1]
    is_root, pending = lanes.iota(nodes) == 0, lanes.read(request.text.at[b], request.lengths - 1)
    tokens = lanes.where(is_root, pending, lanes.load(refs["tokens"].at[b]))
    valid = is_root | (lanes.load(refs["valid"].at[b], 0) != 0)
    valid &= request.running & within(tokens, state.vocab_size)
    parents, valid, depths = prune(lanes.load(refs["parents"].at[b]), valid, nodes)
    valid &= depths < jnp.minimum(tokens_left(request), state.max_depth + 1)
    return tokens, parents, lanes.where(valid, depths, -1)


def _write_node(
    block: Ref, b: jax.Array, node: jax.Array, start: jax.Array, *tree: jax.Array
) -> None:
    token, parent, depth = (lanes.at(field, node) for field in tree)
    valid, parents = depth >= 0, tree[1]
    block.tokens[b, node] = lanes.where(valid, token, 0)
    block.positions[b, node] = lanes.where(valid, start + depth, start)
    block.parents[b, node] = lanes.where(valid, parent, -1)
    block.valid[b, node] = valid

    def clear(other: jax.Array, _: None) -> None:
        block.visible[b, node, other] = other == node

    def mark(_: jax.Array, ancestor: jax.Array) -> jax.Array:
        block.visible[b, node, ancestor] = jnp.bool(True)
        return lanes.at(parents, ancestor)

    lanes.loop(block.visible.shape[2], clear)
    lanes.loop(depth, mark, parent)
