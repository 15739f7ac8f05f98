"""Checks for your own targets and drafters, toys to try them with, and assertions."""

from specjax.testing._pallas import interpret_pallas

__all__ = ["interpret_pallas"]
