import functools
import itertools

import chex
import numpy as np
import pytest
from support import index_cases as cases

from specjax import ops

TOKENS, PARENTS, TARGET = [[0, 5, 6, 8, 9]], [[-1, 0, 0, 2, 2]], [[6, 1, 9, 3, 4]]
CHAIN = [[-1, 0, 1, 2, 3]]


def padded(lists, width):
    return np.array([[*entries, *[-1] * (width - len(entries))] for entries in lists])


def naive_walk(tokens, parents, target, valid, forced):
    node = 0
    while valid[0]:
        children = [c for c in range(node + 1, len(tokens)) if parents[c] == node and valid[c]]
        taken = [c for c in children if forced[c]]
        taken += [c for c in children if tokens[c] == target[node] >= 0]
        yield tokens[taken[0]] if taken else target[node], node
        if not taken:
            return
        node = taken[0]


def naive_verify(*arrays, max_depth):
    width = max_depth + 1
    walks = [list(itertools.islice(naive_walk(*row), width)) for row in zip(*arrays, strict=True)]
    tokens, path = (padded([[step[i] for step in walk] for walk in walks], width) for i in (0, 1))
    return tokens, np.array([len(walk) for walk in walks]), path


def naive_truncate(tokens, count, path, budget, eos):
    kept, hit_eos = np.zeros(tokens.shape, bool), np.zeros(len(tokens), bool)
    for b, j in np.ndindex(tokens.shape):
        if j < count[b] and j < budget[b] and not hit_eos[b]:
            kept[b, j], hit_eos[b] = True, tokens[b, j] >= 0 and tokens[b, j] in eos
    return np.where(kept, tokens, -1), kept.sum(axis=1), np.where(kept, path, -1), hit_eos


def verify(tokens, parents, target, valid, forced, **static):
    return ops.verify_greedy(tokens, parents, target, valid=valid, forced=forced, **static)


def truncate(tokens, count, path, budget, eos, **static):
    return ops.truncate(ops.Accepted(tokens, count, path), budget, eos, **static)


def scored_trees(rng):
    tokens, target = cases.indices(rng, 0, 2, 2, 16, 19)
    chance = rng.random((2, 16, 19))
    return tokens, cases.parents(rng, 16, 19), target, chance[0] < 0.9, chance[1] < 0.1


def runs(rng):
    tokens, path = cases.indices(rng, -1, 9, 2, 16, 5)
    count, budget = cases.indices(rng, 0, 7, 2, 16)
    return tokens, count, path, budget, cases.indices(rng, -1, 9, 2)


class TestExample(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_the_path_holds_the_nodes_that_predicted_the_tokens(self):
        for implementation in ("xla", "ffi", None):
            call = functools.partial(ops.verify_greedy, implementation=implementation)
            accepted = self.variant(call)(*map(np.array, (TOKENS, PARENTS, TARGET)))
            assert cases.as_lists(accepted) == ([[6, 9, 4, -1, -1]], [3], [[0, 2, 4, -1, -1]])


@pytest.mark.parametrize(
    ("arrays", "options", "emitted"),
    [
        ((TOKENS, PARENTS, TARGET), {"forced": [[False, True, False, False, False]]}, [5, 1]),
        ((TOKENS, PARENTS, TARGET), {"valid": [4]}, [6, 9]),
        ((TOKENS, PARENTS, TARGET), {"valid": [0]}, []),
        (([[0, 6, 6, 8, 9]], PARENTS, TARGET), {}, [6, 1]),
        (([[0, -1, -1, -1, -1]], CHAIN, [[999] * 5]), {}, [999]),
        (([[0, 5, -1, 7, 8]], CHAIN, [[5, -1, 7, 8, 9]]), {}, [5, -1]),
    ],
    ids=["forced", "counts", "no root", "no backtracking", "padding", "negative target"],
)
@cases.on_all
def test_what_is_emitted(arrays, options, emitted, implementation):
    accepted = ops.verify_greedy(*arrays, **options, implementation=implementation)
    cases.assert_equal(accepted[:2], (padded([emitted], 5), np.array([len(emitted)])))


@cases.always_on_kernels
def test_any_tree_is_walked_as_the_naive_walk_does(implementation):
    cases.assert_agree(verify, scored_trees, implementation, oracle=naive_verify, max_depth=2)


@pytest.mark.parametrize("max_depth", [0, 130])
@cases.on_kernels
def test_no_depth_and_more_than_the_tree_has(max_depth, implementation):
    cases.assert_agree(
        verify, scored_trees, implementation, oracle=naive_verify, max_depth=max_depth
    )


@cases.always_on_kernels
def test_any_run_is_cut_as_the_naive_cut_does(implementation):
    cases.assert_agree(truncate, runs, implementation, oracle=naive_truncate)


@cases.on_all
def test_a_perfect_draft_stops_at_each_budget_and_at_an_eos_in_each_place(implementation):
    path = np.tile(np.arange(4), (4, 1))
    accepted = ops.Accepted(np.full((4, 4), 5), np.full(4, 4), path)
    cut, hit_eos = ops.truncate(accepted, [0, 1, 2, 9], implementation=implementation)
    assert cases.as_lists((cut.count, hit_eos)) == ([0, 1, 2, 4], [False] * 4)
    accepted = accepted._replace(tokens=np.where(np.eye(4), 2, 5))
    cut, hit_eos = ops.truncate(accepted, [9, 2, 2, 9], [2], implementation=implementation)
    assert cases.as_lists((cut.count, hit_eos)) == ([1, 2, 2, 4], [True, True, False, True])


@cases.on_all
def test_a_rejected_draft_eos_ends_nothing(implementation):
    draft, target = [[0, 5, 2, 2, 2]], [[5, 9, 2, 2, 2]]
    accepted = ops.verify_greedy(draft, CHAIN, target, implementation=implementation)
    cut, hit_eos = ops.truncate(accepted, [9], [2], implementation=implementation)
    assert cases.as_lists((cut.tokens, hit_eos)) == ([[5, 9, -1, -1, -1]], [False])


@cases.on_kernels
def test_vmap_and_x64(implementation):
    cases.assert_maps_with_x64(verify, scored_trees, implementation, max_depth=2)
    cases.assert_maps_with_x64(truncate, runs, implementation)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"target_tokens must have shape \[B=1, N=5\]"):
        ops.verify_greedy(TOKENS, PARENTS, [[1, 2]])
    with pytest.raises(ValueError, match="max_depth must be from 0"):
        ops.verify_greedy(TOKENS, PARENTS, TARGET, max_depth=-1)
    with pytest.raises(TypeError, match="accepted must be an Accepted"):
        ops.truncate(TOKENS, [1])
