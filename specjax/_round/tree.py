"""Turns a proposal, however wrong or broken, into a block that the target can run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax._capabilities import TargetCapabilities
from specjax._protocols import Block, Proposal, Target, text_at
from specjax._round.append import tokens_left
from specjax._state.state import State
from specjax._state.tree_budget import tree_sizes
from specjax._util.indexing import first_true, follow, within


def widened(proposal: Proposal, spare: int) -> Proposal:
    """With `spare` more nodes, all invalid."""

    def pad(field: jax.Array) -> jax.Array:
        return jnp.pad(field, [(0, 0), (0, spare)] + [(0, 0)] * (field.ndim - 2))

    return jax.tree.map(pad, proposal)


def fitted(
    proposal: Proposal, target: Target, state: State, along: Any = None
) -> tuple[Proposal, Any]:
    """As many nodes as the round has room for; where it takes only chains, the first children.

    Arrays [B, N, ...] in `along` keep step with the nodes.
    """
    nodes = min(state.nodes, proposal.tokens.shape[1])
    if not (TargetCapabilities(target).chains_only or state.rule._judges_chains):
        return jax.tree.map(lambda field: field[:, :nodes], (proposal, along))
    node = jnp.arange(proposal.tokens.shape[1], dtype=jnp.int32)
    parents = jnp.where(proposal.valid & (proposal.parents < node[None]), proposal.parents, -1)
    line = follow(first_true(parents[:, None] == node[None, :, None]), nodes)
    rows = jnp.arange(len(line))[:, None]
    proposal, along = jax.tree.map(lambda field: field[rows, line.clip(0)], (proposal, along))
    parents = jnp.broadcast_to(node[:nodes] - 1, line.shape)
    return dataclasses.replace(proposal, parents=parents, valid=line >= 0), along


def of_block(block: Block, proposal: Proposal) -> Proposal:
    """`proposal`, with the tree that `screened` made of it."""
    return dataclasses.replace(
        proposal, tokens=block.tokens, parents=block.parents, valid=block.valid
    )


def screened(state: State, proposal: Proposal) -> Block:
    """Roots the tree at the pending token. A bad node goes with its subtree.

    So does one too deep to be emitted, which keeps every position within the target's context.
    """
    is_root = jnp.arange(proposal.tokens.shape[1])[None] == 0
    tokens = jnp.where(is_root, text_at(state.text, state.lengths - 1, 1), proposal.tokens)
    valid = state.running[:, None] & (is_root | proposal.valid) & within(tokens, state.vocab_size)
    block = Block.from_tree(
        tokens, proposal.parents, state.committed, valid, implementation=state.implementation
    )
    levels = tokens_left(state).clip(max=state.max_depth + 1)
    return pruned(block, block.depths < levels[:, None])


def paced(
    target: Target, state: State, proposal: Proposal
) -> tuple[State, Block, jax.Array | None]:
    """The screened tree, less the nodes that are not expected to pay; and its `smallest_size`."""
    block = screened(state, proposal)
    if state.pace is not None:
        pace, nodes = state.pace.choose(target, block, proposal.chances)
        block = pruned(block, jnp.arange(block.valid.shape[1])[None] < nodes)
        state = dataclasses.replace(state, pace=pace.running(block))
    return state, block, smallest_size(target, state, block)


def smallest_size(target: Target, state: State, block: Block) -> jax.Array | None:
    """int32 []: the first of `tree_sizes` to hold every valid node. None if there is no choice."""
    sizes = tree_sizes(target, *block.valid.shape)
    if state.pace is None or len(sizes) == 1:
        return None
    return jnp.stack([block.valid[:, size:].any() for size in sizes[:-1]]).sum(dtype=jnp.int32)


def pruned(block: Block, keep: jax.Array) -> Block:
    """Makes padding of the other nodes. `keep` must hold the parent of each node that it holds."""
    valid = block.valid & keep
    itself = jnp.eye(valid.shape[1], dtype=bool)[None]
    return Block(
        jnp.where(valid, block.tokens, 0),
        block.start,
        jnp.where(valid, block.positions, block.start[:, None]),
        jnp.where(valid, block.parents, -1),
        valid,
        jnp.where(valid[..., None], block.visible, itself),
    )


def prefix(block: Block, size: int) -> Block:
    fields = block.tokens, block.positions, block.parents, block.valid
    tokens, positions, parents, valid = (field[:, :size] for field in fields)
    return Block(tokens, block.start, positions, parents, valid, block.visible[:, :size, :size])
