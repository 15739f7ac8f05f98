"""Exact probabilities of token sequences, and tests of samples against them."""

import numpy as np

from specjax import testing
from specjax.testing._distributions import SIGNIFICANCE, p_value


def joint(next_probs, length):
    """The probability [V] * length of every sequence; `next_probs(prefix)` gives [V]."""

    def after(prefix):
        probs = np.asarray(next_probs(prefix), np.float64)
        if len(prefix) + 1 == length:
            return probs
        return np.stack([p * after((*prefix, token)) for token, p in enumerate(probs)])

    return after(())


def assert_follows(samples, probs):
    samples = np.asarray(samples)
    testing.assert_same_distribution(samples.reshape(len(samples), -1), np.asarray(probs, float))


def assert_differs(samples, probs):
    """For a wrong variant: `assert_follows` fails on it, and not by luck."""
    chance = p_value(samples, probs)
    assert chance < SIGNIFICANCE**2, f"the test cannot tell these samples apart: p = {chance:.2g}"
