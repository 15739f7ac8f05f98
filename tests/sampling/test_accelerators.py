"""What `xla` runs on a GPU or a TPU in place of a loop or a sort gives what a CPU's code does."""

import jax
import numpy as np

from specjax._sampling import draw, ranking


def test_top_k_by_groups_equals_a_stable_sort():
    rng = np.random.default_rng(0)
    rows = rng.integers(-150, 0, (6, 1003)).astype(np.float32)
    rows[1], rows[2], rows[3, :-5], rows[4, -20:] = 1, -np.inf, -np.inf, np.arange(20)
    order = np.argsort(-rows, 1, stable=True)[:, :20]
    values, ids = jax.jit(ranking._top_k_by_groups, static_argnums=1)(rows, 20)
    np.testing.assert_array_equal(ids, order)
    np.testing.assert_array_equal(values, np.take_along_axis(rows, order, 1))


def test_radix_select_finds_the_distance_at_which_the_weights_reach_the_goal():
    rng = np.random.default_rng(0)
    distance = (rng.integers(2**31, size=(40, 1, 50)) >> rng.integers(31, size=(40, 1, 1))).astype(
        "i"
    )
    weights = rng.integers(1, 9, distance.shape).astype(np.float32)
    goal = np.ceil(rng.random((40, 1, 1)) * weights.sum(-1, keepdims=True)).astype(np.float32)
    reached = (weights[:, :, None] * (distance[:, :, None] <= distance[..., None])).sum(-1) >= goal
    expected = np.where(reached, distance, 2**31 - 1).min(-1, keepdims=True)
    for search in draw._edge_by_radix_select, draw._edge_by_bisection:
        np.testing.assert_array_equal(jax.jit(search)(distance, weights, goal), expected)
