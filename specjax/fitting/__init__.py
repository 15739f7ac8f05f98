"""Fits a draft head to a model's own generations. It needs the [fit] extra."""

from specjax.fitting._fit import fit_head

__all__ = ["fit_head"]
