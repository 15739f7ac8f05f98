"""Checks for your own targets and drafters, toys to try them with, and assertions."""

from specjax.testing._assertions import assert_same_output, assert_valid_tree
from specjax.testing._check_drafter import check_drafter
from specjax.testing._check_target import check_target
from specjax.testing._distributions import assert_same_distribution
from specjax.testing._pallas import interpret_pallas
from specjax.testing._toys import BigramTarget, FixedDrafter, ScriptedDrafter, ToyTarget

__all__ = [
    "BigramTarget",
    "FixedDrafter",
    "ScriptedDrafter",
    "ToyTarget",
    "assert_same_distribution",
    "assert_same_output",
    "assert_valid_tree",
    "check_drafter",
    "check_target",
    "interpret_pallas",
]
