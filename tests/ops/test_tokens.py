import numpy as np
import pytest
from support import index_cases as cases

from specjax import ops


def naive_pending(tokens, count):
    return np.array([tokens[b, n - 1] if 1 <= n <= 5 else -1 for b, n in enumerate(count)])


def naive_shift(tokens, count, last):
    result = tokens.copy()
    for b, n in enumerate(count):
        if 1 <= n <= 5:
            result[b, :n] = [*tokens[b, 1:n], last[b]]
    return result


def runs(rng):
    return cases.indices(rng, 0, 99, 8, 5), cases.indices(rng, -1, 7, 8)


def shifts(rng):
    return *runs(rng), cases.indices(rng, 100, 200, 8)


@pytest.mark.parametrize(
    ("function", "draw", "oracle"),
    [(ops.pending_tokens, runs, naive_pending), (ops.shift_tokens, shifts, naive_shift)],
)
@cases.always_on_kernels
def test_any_count_gives_the_naive_result(function, draw, oracle, implementation):
    cases.assert_agree(function, draw, implementation, oracle=oracle)


@cases.on_kernels
def test_vmap_and_x64(implementation):
    cases.assert_maps_with_x64(ops.pending_tokens, runs, implementation)
    cases.assert_maps_with_x64(ops.shift_tokens, shifts, implementation)


def test_a_concrete_count_may_be_zero_but_not_too_large():
    assert ops.pending_tokens([[4, 5], [6, 7]], [0, 2]).tolist() == [-1, 7]
    with pytest.raises(ValueError, match="count must be from 0 to 2, got 3"):
        ops.pending_tokens([[4, 5]], [3])
    with pytest.raises(ValueError, match="count must be from 0 to 2, got -1"):
        ops.shift_tokens([[4, 5]], [-1], [6])
