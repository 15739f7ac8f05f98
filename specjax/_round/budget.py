"""Runs only as much of each tree as is expected to pay. `TreeBudget` holds the policy."""

import dataclasses

from specjax._protocols import Target
from specjax._round.stopping import tokens_left
from specjax._round.tree import DraftTree
from specjax._state.pass_shapes import narrowed
from specjax._state.state import State


def apply_budget(target: Target, state: State, tree: DraftTree) -> tuple[State, DraftTree]:
    """Prunes the trees to the nodes that give the most expected tokens for their cost."""
    if state.tree_budget is None:
        return state, tree
    budget = state.tree_budget.at_lengths(state.lengths, state.running)
    values = budget.token_values(state.running, tokens_left(state))
    budget, sizes = budget.choose_sizes(target, tree.block, tree.chances, values)
    shapes = narrowed(budget.shapes, tree.shapes[-1].width)
    tree = dataclasses.replace(tree.prune(sizes), shapes=shapes)
    return dataclasses.replace(state, tree_budget=budget), tree
