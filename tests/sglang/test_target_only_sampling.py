import functools

import jax
import numpy as np
import pytest
from support.distributions import assert_differs, assert_follows
from support.sampling_cases import first_three, generate, language, random_trees, walk_oracle

from specjax.sglang import tree_speculative_sampling_target_only as sample

B, N, V, S = 200, 7, 4, 3


def shuffled_case():
    """Nodes, siblings and flat indices all out of order; the arrays, and each node's children."""
    rng = np.random.default_rng(0)
    tokens, parents, probs, coins = random_trees(0, B, N, V)
    first, following = np.full((2, B, N), -1)
    children = [[[] for _ in range(N)] for _ in range(B)]
    for b in range(B):
        name = [0, *rng.permutation(np.arange(1, N))]
        for node in rng.permutation(np.arange(1, N)):
            child, parent = name[node], name[parents[b, node]]
            first[b, parent], following[b, child] = child, first[b, parent]
            children[b][parent].insert(0, child)
    flat = rng.permutation(B * N).reshape(B, N)
    return [tokens, flat, first, following, coins[:, :-1], coins[:, -1], probs], children


@pytest.mark.parametrize(("single", "acc"), [(1, 1), (0.4, 1), (1, 0.5), (0, 0)])
@pytest.mark.parametrize("with_scratch", [False, True])
def test_matches_the_oracle(single, acc, with_scratch):
    arrays, children = shuffled_case()
    tokens, flat, _, _, coins, final, probs = arrays
    scratch = probs[::-1] * with_scratch
    options = {"num_spec_step": S, "threshold_single": single, "threshold_acc": acc}
    got = sample(*arrays, scratch if with_scratch else None, **options)
    predicts, index = np.full(B * N, -1), np.full((B, S), -1)
    for b in range(B):
        emitted, path = walk_oracle(
            tokens[b], children[b], probs[b], [*coins[b], final[b]], S, single, acc, scratch[b]
        )
        predicts[flat[b, path]], index[b, : len(path)] = emitted, flat[b, path]
    np.testing.assert_array_equal(got.predicts, predicts)
    np.testing.assert_array_equal(got.accept_index, index)
    np.testing.assert_array_equal(got.accept_token_num, (index >= 0).sum(1) - 1)


def test_a_row_without_weight_gives_the_last_token():
    arrays, _ = shuffled_case()
    got = sample(*arrays[:-1], arrays[-1] * 0, num_spec_step=S, threshold_single=0)
    assert not np.any(got.accept_token_num)
    assert (np.asarray(got.predicts)[arrays[1][:, 0]] == V - 1).all()


@pytest.mark.parametrize(("second", "check"), [(1, assert_follows), (0, assert_differs)])
def test_first_three_tokens_follow_the_target_unless_siblings_repeat(second, check):
    target, parents = language(), np.array([-1, 0, 0, 2])

    def one_round(context, rng):
        batch = len(context)
        tokens = np.c_[context[:, 1], np.tile([0, second, 2], (batch, 1))]
        before = np.where(parents >= 0, tokens[:, parents], context[:, :1])
        links = (np.tile(row, (batch, 1)) for row in ([1, -1, 3, -1], [-1, 2, -1, -1]))
        flat, coins = np.arange(batch * 4).reshape(-1, 4), rng.random((batch, 5))
        got = sample(
            tokens, flat, *links, coins[:, :4], coins[:, 4], target[before, tokens], num_spec_step=3
        )
        index = np.asarray(got.accept_index)
        return np.where(index >= 0, np.asarray(got.predicts)[index], -1)

    check(generate(one_round), first_three(target))


def test_traced_wild_links_harm_no_other_request():
    arrays, _ = shuffled_case()
    wanted = sample(*arrays, num_spec_step=S)
    tokens, flat, first, following = arrays[:4]
    tokens[0], flat[1], flat[2, 1:], first[3], following[4], first[5] = -1, B * N, -1, 2**40, 1, 0
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        got = jax.jit(functools.partial(sample, num_spec_step=S))(*arrays)
    assert all(field.dtype == np.int32 for field in got)
    assert np.asarray(got.accept_token_num)[:4].tolist() == [0, -1, 0, 0]
    np.testing.assert_array_equal(got.accept_index[6:], wanted.accept_index[6:])
    np.testing.assert_array_equal(got.predicts[flat[6:]], wanted.predicts[flat[6:]])


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        (1, 0, "retrive_index must not repeat"),
        (2, N, "retrive_next_token must be from -1 to 6"),
        (3, 1, "retrive_next_sibling must end"),
        (5, 1, "uniform_samples_for_final_sampling must be at least 0 and below 1"),
    ],
)
def test_concrete_bad_values_raise(argument, value, message):
    arrays, _ = shuffled_case()
    arrays[argument][:] = value
    with pytest.raises(ValueError, match=message):
        sample(*arrays, num_spec_step=S)
