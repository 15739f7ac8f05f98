"""Turns a proposal, however wrong or broken, into a block that the target can run."""

import jax
import jax.numpy as jnp

from specjax._emit import room
from specjax._protocols import Block, Proposal, Target, text_at
from specjax._state import State
from specjax.ops._checks import Arguments
from specjax.ops._indexing import first_true, follow, take, within


def checked(proposal: Proposal, batch: int, nodes: int | None = None) -> Proposal:
    if not isinstance(proposal, Proposal):
        raise TypeError(f"a proposal must be a specjax.Proposal, got {type(proposal).__name__}")
    arguments = Arguments(B=batch) if nodes is None else Arguments(B=batch, N=nodes)
    chances = proposal.chances
    return Proposal(
        arguments.indices("proposal.tokens", proposal.tokens, "B N"),
        arguments.indices("proposal.parents", proposal.parents, "B N"),
        arguments.flags("proposal.valid", proposal.valid, "B N"),
        None if chances is None else arguments.floats("proposal.chances", chances, "B N"),
    )


def fitted(proposal: Proposal, target: Target, nodes: int) -> Proposal:
    """The first `nodes` nodes; for a target that takes only chains, of the line of first children."""
    if not getattr(target, "chains_only", False):
        return jax.tree.map(lambda field: field[:, :nodes], proposal)
    node = jnp.arange(proposal.tokens.shape[1], dtype=jnp.int32)
    parents = jnp.where(proposal.valid & (proposal.parents < node[None]), proposal.parents, -1)
    line = follow(first_true(parents[:, None] == node[None, :, None]), nodes)
    return Proposal(
        take(proposal.tokens, line),
        jnp.broadcast_to(node[:nodes] - 1, line.shape),
        line >= 0,
        None if proposal.chances is None else take(proposal.chances, line),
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
    levels = room(state).clip(max=state.accepted_by_depth.shape[1] + 1)
    return pruned(block, block.depths < levels[:, None])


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
