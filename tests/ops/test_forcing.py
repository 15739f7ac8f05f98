import functools

import jax
import numpy as np
import pytest
from support.sampling_cases import lists, random_trees

from specjax.ops import Accepted, force_length, force_reference

TREE = [[0, 5, 6, 8, 9]], [[-1, 0, 0, 2, 2]], [[6, 1, 9, 3, 4]]


@pytest.mark.parametrize(
    ("length", "tokens", "path"),
    [(1, [6], [0]), (2, [5, 1], [0, 1]), (3, [6, 8, 3], [0, 2, 3]), (4, [], [])],
)
def test_forced_length_takes_the_first_node_that_is_deep_enough(length, tokens, path):
    accepted, ok = force_length(*TREE, length)
    assert lists(accepted) == [tokens] and accepted.path[0].tolist()[: len(path)] == path
    assert ok.tolist() == [bool(tokens)]


def test_forced_length_matches_the_oracle_under_jit_and_vmap(implementation):
    rng = np.random.default_rng(0)
    tokens, parents, _, _ = random_trees(0, 200, 8, 20)
    tokens, target, valid = tokens - 1, tokens[::-1], rng.random((200, 8)) < 0.85
    parents = np.where(rng.random((200, 8)) < 0.1, rng.choice([-5, 7, 2**32], (200, 8)), parents)
    force = functools.partial(force_length, length=3, max_depth=3, implementation=implementation)
    with jax.enable_x64():
        mapped = jax.jit(jax.vmap(lambda t, p, g, v: force(t, p, g, valid=v)))
        accepted, ok = mapped(*(x.reshape(2, 100, 8) for x in (tokens, parents, target, valid)))
    got = lists(np.concatenate(np.asarray(field)) for field in accepted)
    for b in range(200):
        paths = {0: []} if valid[b, 0] else {}
        for node in range(1, 8):
            if valid[b, node] and tokens[b, node] >= 0 and parents[b, node] in paths:
                paths[node] = [*paths[parents[b, node]], tokens[b, node]]
        deep = [[*drafts, target[b, node]] for node, drafts in paths.items() if len(drafts) == 2]
        assert got[b] == [*deep, []][0]
    assert np.ravel(ok).tolist() == [bool(row) for row in got]


@pytest.mark.parametrize(("length", "max_depth"), [(0, None), (6, None), (3, 1)])
def test_a_length_that_no_tree_of_this_shape_has_is_refused(length, max_depth):
    with pytest.raises(ValueError, match=f"length must be from 1 to ., got {length}"):
        force_length(*TREE, length, max_depth=max_depth)


@pytest.mark.parametrize(
    ("tokens", "reference", "wanted", "own"),
    [
        ([4, 5, 6], [4, 5, 6, 7], [4, 5, 6], 6),
        ([4, 5, 6], [4, 9, 8, 7], [4, 9], 5),
        ([4, 5, 6], [0, 5, 6, 7], [0], 4),
        ([4, 5, 6], [4, 5, 9, 7], [4, 5, 9], 6),
        ([4, 5, 6], [4, -1, -1, -1], [4, 5, 6], 6),
        ([4, 5, 6], [-1, 9, -1, -1], [4, 9], 5),
        ([4, -1], [4, 5, 6, 7], [4, -1], -1),
        ([], [4, 5, 6, 7], [], -1),
    ],
)
def test_teacher_forcing_only_shortens(tokens, reference, wanted, own):
    def padded(row):
        return np.array([row + [-1] * (4 - len(row))])

    path = [0, 2, 5][: len(tokens)]
    accepted = Accepted(padded(tokens), np.array([len(tokens)]), padded(path))
    forced, own_token = jax.jit(force_reference)(accepted, np.array([reference]))
    assert lists(forced) == [wanted] and own_token.tolist() == [own]
    np.testing.assert_array_equal(forced.path, padded(path[: len(wanted)]))


def test_teacher_forcing_names_bad_arguments():
    with pytest.raises(ValueError, match=r"reference must have shape \[B=1, A=2\]"):
        force_reference(Accepted([[1, 2]], [2], [[0, 1]]), [[1]])
    with pytest.raises(TypeError, match="accepted must be an Accepted"):
        force_reference([[1, 2]], [[1, 2]])
