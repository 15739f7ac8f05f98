"""Turns a proposal, however wrong or broken, into a tree that the target can run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax._capabilities import TargetCapabilities
from specjax._protocols import Block, Proposal, Target, text_at
from specjax._round import kernels
from specjax._round.stopping import tokens_left
from specjax._state.pass_shapes import PassShape, narrowed
from specjax._state.state import State
from specjax._util.indexing import first_true, follow, within
from specjax._util.records import record, static


@record
class DraftTree:
    """A validated tree, with whatever else is known of its nodes."""

    block: Block
    chances: jax.Array | None  # [B, N], as in `Proposal`
    probs: jax.Array | None  # [B, N, V], as in `Proposal`
    bitmask: jax.Array | None  # [B, N, W], as in `verify`
    shapes: tuple[PassShape, ...] = static()  # to run it in, ascending; the last holds every node

    def as_proposal(self) -> Proposal:
        block = self.block
        return Proposal(block.tokens, block.parents, block.valid, self.chances, self.probs)

    def prune(self, sizes: jax.Array) -> "DraftTree":
        """Makes padding of all but each request's first `sizes` ([B] or []) nodes."""
        keep = jnp.arange(self.block.valid.shape[1])[None] < sizes.reshape(-1, 1)
        return dataclasses.replace(self, block=_prune(self.block, keep))

    def first_nodes(self, width: int) -> "DraftTree":
        """The same tree in narrower arrays."""
        rest = self.chances, self.probs, self.bitmask
        chances, probs, bitmask = jax.tree.map(lambda field: field[:, :width], rest)
        return DraftTree(narrow_block(self.block, width), chances, probs, bitmask, self.shapes)


def narrow_block(block: Block, width: int) -> Block:
    """The block of the first `width` nodes."""
    block = jax.tree.map(lambda field: field[:, :width] if field.ndim > 1 else field, block)
    return dataclasses.replace(block, visible=block.visible[..., :width])


def validate_tree(
    target: Target, state: State, proposal: Proposal, bitmask: jax.Array | None = None
) -> DraftTree:
    """Cuts a proposal to a shape that the target and the rule take, and drops its bad nodes."""
    nodes = min(state.nodes, proposal.tokens.shape[1])
    if TargetCapabilities(target).chains_only or state.requests.rule._verifies_chains:
        proposal, bitmask = _first_children(proposal, bitmask, nodes)
    else:
        proposal, bitmask = jax.tree.map(lambda field: field[:, :nodes], (proposal, bitmask))
    compiled = () if state.tree_budget is None else state.tree_budget.shapes
    shapes = narrowed((*compiled, PassShape(nodes, nodes)), nodes)
    block = build_block(state, proposal)
    return DraftTree(block, proposal.chances, proposal.probs, bitmask, shapes)


def build_block(state: State, proposal: Proposal) -> Block:
    """Roots the tree at the pending token. A bad node is dropped with its subtree.

    So is one too deep to be emitted, which keeps every position within the target's context.
    """
    if state.implementation == "pallas":
        return kernels.build_block(state, proposal)
    is_root = jnp.arange(proposal.tokens.shape[1])[None] == 0
    tokens = jnp.where(is_root, text_at(state.text, state.lengths - 1, 1), proposal.tokens)
    valid = state.running[:, None] & (is_root | proposal.valid) & within(tokens, state.vocab_size)
    start, implementation = state.progress.committed, state.implementation
    block = Block.from_tree(tokens, proposal.parents, start, valid, implementation=implementation)
    levels = tokens_left(state).clip(max=state.max_depth + 1)
    return _prune(block, block.depths < levels[:, None])


def _first_children(proposal: Proposal, bitmask: Any, nodes: int) -> tuple[Proposal, Any]:
    """The chain of so many `nodes` that goes from the root through each node's first child."""
    node = jnp.arange(proposal.tokens.shape[1], dtype=jnp.int32)
    parents = jnp.where(proposal.valid & (proposal.parents < node[None]), proposal.parents, -1)
    chain = follow(first_true(parents[:, None] == node[None, :, None]), nodes)
    rows = jnp.arange(len(chain))[:, None]
    proposal, bitmask = jax.tree.map(lambda field: field[rows, chain.clip(0)], (proposal, bitmask))
    parents = jnp.broadcast_to(node[:nodes] - 1, chain.shape)
    return dataclasses.replace(proposal, parents=parents, valid=chain >= 0), bitmask


def _prune(block: Block, keep: jax.Array) -> Block:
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
