import numpy as np
import pytest
from support.distributions import joint

from specjax.testing import assert_same_distribution
from specjax.testing._distributions import _chi_square_p_value, p_value, two_sample_p_value


@pytest.mark.parametrize(
    ("statistic", "freedom", "tail"),
    [(3.841, 1, 0.05), (9.210, 2, 0.01), (20.515, 5, 0.001), (124.342, 100, 0.05)],
)
def test_tail_matches_the_printed_tables(statistic, freedom, tail):
    expected = np.full((1, freedom + 1), 100.0)
    observed = expected + np.sqrt(statistic * 100 / (freedom + 1))
    assert _chi_square_p_value(observed, expected) == pytest.approx(tail, rel=1e-3)


def test_p_values_of_a_true_sampler_are_uniform_even_with_rare_cells():
    rng = np.random.default_rng(0)
    probs = np.array([0.5, 0.3, 0.197, 0.001, 0.001, 0.001, 0])
    values = [p_value(rng.choice(7, 2000, p=probs), probs) for _ in range(400)]
    np.testing.assert_allclose(np.quantile(values, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.07)


@pytest.mark.parametrize("token", [2, 3, -1])
def test_one_impossible_sample_fails(token):
    assert p_value([0, 1] * 500, [0.5, 0.5, 0]) == 1
    assert p_value([0, 1] * 500 + [token], [0.5, 0.5, 0]) == 0


def test_joint_multiplies_along_each_sequence():
    table = {(): [0.25, 0.75], (0,): [1, 0], (1,): [0.2, 0.8]}
    np.testing.assert_allclose(joint(table.get, 2), [[0.25, 0], [0.15, 0.6]])


def test_p_values_of_two_true_samplers_are_uniform():
    rng = np.random.default_rng(0)
    probs = np.array([0.6, 0.3, 0.098, 0.001, 0.001])
    pairs = ([rng.choice(5, (n, 2), p=probs) for n in (300, 700)] for _ in range(1000))
    values = [two_sample_p_value(*pair) for pair in pairs]
    np.testing.assert_allclose(np.quantile(values, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.07)


def test_tokens_that_are_right_one_by_one_fail_as_a_sequence():
    pairs, others = np.random.default_rng(0).integers(3, size=(2, 500, 2))
    for expected in np.full((3, 3), 1 / 9), others:
        assert_same_distribution(pairs, expected)
        with pytest.raises(AssertionError, match="do not follow"):
            assert_same_distribution(pairs[:, [0, 0]], expected)


@pytest.mark.parametrize(
    ("samples", "expected", "message"),
    [
        ([0, 1, 0], [0.5, 0.5], "too few samples"),
        ([0] * 99, [0] * 99, "too few outcomes"),
        ([0, 1] * 99, [2.0, 1.0], "sum to 1, got 3"),
        ([[0, 1]] * 99, [0.5, 0.5], r"shape \[n, 1\]"),
    ],
)
def test_what_cannot_be_tested_does_not_pass(samples, expected, message):
    with pytest.raises(ValueError, match=message):
        assert_same_distribution(samples, expected)
