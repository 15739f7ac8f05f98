"""Pearson's chi-square test of sampled token sequences."""

import numpy as np
from jax.typing import ArrayLike

# With a fixed seed, this is the chance that a new seed or a new JAX fails a correct sampler.
SIGNIFICANCE = 1e-5
_LARGE_COUNT = 10


def assert_same_distribution(
    samples: ArrayLike, expected: ArrayLike, *, significance: float = SIGNIFICANCE
) -> None:
    """Raises `AssertionError` if a chi-square test tells `samples` from `expected`.

    Args:
        samples: integers [n] or [n, L]: independent draws of one token, or of L in a row.
        expected: floats [V] * L, the exact probability of every sequence; or integers [m] or
            [m, L], draws from the right distribution, such as plain decoding's under other keys.
        significance: the chance that samples of the right distribution fail.
    """
    if not 0 < significance < 1:
        raise ValueError(f"significance must be between 0 and 1, got {significance}")
    drawn = np.issubdtype(np.asarray(expected).dtype, np.integer)
    chance = (two_sample_p_value if drawn else p_value)(samples, expected)
    if not chance > significance:
        raise AssertionError(f"the samples do not follow the distribution: p = {chance:.2g}")


def p_value(samples: ArrayLike, probs: ArrayLike) -> float:
    """How likely `probs` [V] * L is to give a fit as bad as that of `samples` [n, L].

    One sample that is impossible, or no token at all, makes it 0.
    """
    probs = np.asarray(probs, np.float64)
    drawn = _sequences(samples, probs.ndim)
    if not (abs(probs.sum() - 1) < 1e-5 and (probs >= 0).all()):
        raise ValueError(f"expected must hold probabilities that sum to 1, got {probs.sum():g}")
    if ((drawn < 0) | (drawn >= probs.shape)).any():
        return 0.0
    observed = np.bincount(np.ravel_multi_index(tuple(drawn.T), probs.shape), minlength=probs.size)
    expected = probs.ravel() / probs.sum() * len(drawn)
    if observed[expected == 0].any():
        return 0.0
    return _chi_square_p_value(observed[None], expected[None])


def two_sample_p_value(samples: ArrayLike, others: ArrayLike) -> float:
    """How likely one distribution is to give two sets of samples as unlike as these."""
    second = _sequences(others)
    both = np.concatenate([_sequences(samples, second.shape[1]), second])
    kinds, kind = np.unique(both, axis=0, return_inverse=True)
    halves = np.split(kind.ravel(), [len(both) - len(second)])
    observed = np.stack([np.bincount(half, minlength=len(kinds)) for half in halves])
    return _chi_square_p_value(observed, np.outer(observed.sum(1), observed.sum(0)) / len(both))


def _sequences(samples: ArrayLike, length: int | None = None) -> np.ndarray:
    array = np.asarray(samples)
    if not np.issubdtype(array.dtype, np.integer):
        raise TypeError(f"samples must hold integers, got {array.dtype}")
    rows = array[:, None] if array.ndim == 1 else array
    if rows.ndim != 2 or length not in (None, rows.shape[1]):
        raise ValueError(f"samples must have shape [n, {length or 'L'}], got {list(array.shape)}")
    return rows


def _chi_square_p_value(observed: np.ndarray, expected: np.ndarray) -> float:
    """The p-value of counts [sets, outcomes], for one set of samples or for two."""
    from scipy.stats import chi2  # type: ignore[import-untyped]  # slow to import

    # The statistic is chi-square only where counts are large, so the rarest outcomes become one.
    order = np.argsort(expected.min(0))
    least = expected.min(0)[order]
    rare = max((least < _LARGE_COUNT).sum(), np.searchsorted(least.cumsum(), _LARGE_COUNT) + 1)
    if rare >= len(order):
        raise ValueError("there are too few samples, or too few outcomes, to test anything")
    observed, expected = (
        np.column_stack([counts[:, order[:rare]].sum(1), counts[:, order[rare:]]])
        for counts in (observed, expected)
    )
    return float(chi2.sf(((observed - expected) ** 2 / expected).sum(), expected.shape[1] - 1))
