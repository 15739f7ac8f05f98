"""Pearson's chi-square test of sampled token sequences against their exact probabilities."""

import math

import numpy as np

# Tests are seeded, so this is the chance that a new seed or a new JAX fails a correct sampler.
SIGNIFICANCE = 1e-5


def joint(next_probs, length):
    """The probability [V] * length of every sequence; `next_probs(prefix)` gives [V]."""

    def after(prefix):
        probs = np.asarray(next_probs(prefix), np.float64)
        if len(prefix) + 1 == length:
            return probs
        return np.stack([p * after((*prefix, token)) for token, p in enumerate(probs)])

    return after(())


def chi_square_tail(statistic, freedom):
    """P(X >= statistic) for a chi-square X, by the finite series for whole degrees of freedom."""
    if statistic <= 0:
        return 1.0
    x, odd = statistic / 2, freedom % 2
    powers = (i + odd / 2 for i in range(freedom // 2))
    series = sum(math.exp(a * math.log(x) - x - math.lgamma(a + 1)) for a in powers)
    return series + odd * math.erfc(math.sqrt(x))


def p_value(samples, probs):
    """How likely `probs` [V] * L is to give a misfit as bad as that of `samples` [n, L].

    One sample that is impossible, or no token at all, makes it 0.
    """
    probs = np.asarray(probs, np.float64)
    samples = np.asarray(samples).reshape(len(samples), probs.ndim)
    assert abs(probs.sum() - 1) < 1e-5, f"probs sum to {probs.sum()}"
    if ((samples < 0) | (samples >= probs.shape)).any():
        return 0.0
    observed = np.bincount(np.ravel_multi_index(samples.T, probs.shape), minlength=probs.size)
    expected = probs.ravel() / probs.sum() * len(samples)
    if observed[expected == 0].any():
        return 0.0
    # The statistic is chi-square only where counts are large, so the rarest cells become one.
    order = np.argsort(expected)
    observed, expected = observed[order], expected[order]
    rare = max((expected < 10).sum(), np.searchsorted(expected.cumsum(), 10) + 1)
    observed, expected = (np.append(x[:rare].sum(), x[rare:]) for x in (observed, expected))
    assert len(expected) > 1, "too few samples, or outcomes, to test anything"
    return chi_square_tail(((observed - expected) ** 2 / expected).sum(), len(expected) - 1)


def assert_follows(samples, probs):
    chance = p_value(samples, probs)
    assert chance > SIGNIFICANCE, f"the samples do not follow the distribution: p = {chance:.2g}"


def assert_differs(samples, probs):
    """For a wrong variant: `assert_follows` fails on it, and not by luck."""
    chance = p_value(samples, probs)
    assert chance < SIGNIFICANCE**2, f"the test cannot tell these samples apart: p = {chance:.2g}"
