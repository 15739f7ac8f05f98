"""Runs only as much of a tree as is expected to pay. `TreeBudget` holds the policy."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from specjax._protocols import Target
from specjax._round.tree import DraftTree
from specjax._state.outputs import Info
from specjax._state.state import State
from specjax._state.tree_budget import compiled_widths
from specjax._util.control_flow import switch_in_place

Verify = Callable[[State, DraftTree, int], tuple[State, Info]]


def apply_budget(target: Target, state: State, tree: DraftTree) -> tuple[State, DraftTree]:
    """Prunes the tree to the size that gives the most expected tokens for its cost."""
    if state.tree_budget is None:
        return state, tree
    budget, size = state.tree_budget.choose_size(target, tree.block, tree.chances)
    tree = tree.prune(size)
    return dataclasses.replace(state, tree_budget=budget.note_declined(tree.block)), tree


def at_smallest_width(
    verify: Verify, target: Target, state: State, tree: DraftTree
) -> tuple[State, Info]:
    """Calls `verify` with the smallest of the compiled widths that holds every valid node."""
    batch, nodes = tree.block.valid.shape
    widths = (nodes,) if state.tree_budget is None else compiled_widths(target, batch, nodes)
    if len(widths) == 1:
        return verify(state, tree, nodes)
    index = jnp.stack([tree.block.valid[:, width:].any() for width in widths[:-1]])

    def run(width: int, carry: tuple[State, Info]) -> tuple[State, Info]:
        return verify(carry[0], tree, width)

    tokens = jnp.full((batch, state.max_depth + 1), -1, jnp.int32)
    logits = jnp.zeros((batch, state.vocab_size), jnp.float32)
    blank = Info(tokens, tokens[:, 0], tokens, tree.as_proposal(), logits, tokens[:, 0])
    # `pallas` needs a newer jax than the one that copies the cache around a `lax.switch`.
    switch = jax.lax.switch if state.implementation == "pallas" else switch_in_place
    with jax.named_scope("switch"):
        return switch(index.sum(dtype=jnp.int32), [partial(run, w) for w in widths], (state, blank))
