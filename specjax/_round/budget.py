"""Runs only as much of a tree as is expected to pay. `TreeBudget` holds the policy."""

import dataclasses

from specjax._protocols import Target
from specjax._round.tree import DraftTree
from specjax._state.state import State


def apply_budget(target: Target, state: State, tree: DraftTree) -> tuple[State, DraftTree]:
    """Prunes the tree to the size that gives the most expected tokens for its cost."""
    if state.tree_budget is None:
        return state, tree
    budget, size = state.tree_budget.choose_size(target, tree.block, tree.chances)
    tree = dataclasses.replace(tree.prune(size), widths=budget.widths_up_to(tree.widths[-1]))
    return dataclasses.replace(state, tree_budget=budget.note_declined(tree.block)), tree
