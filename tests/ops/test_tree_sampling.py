import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.distributions import assert_differs, assert_follows
from support.sampling_cases import (
    BELOW_ONE,
    first_three,
    generate,
    language,
    lists,
    pick,
    random_trees,
    walk_oracle,
)

from specjax.ops import verify_tree_sampling

pytestmark = pytest.mark.thorough

P = language()
B, PARENTS = 20_000, np.array([-1, 0, 0, 1, 2, 2, 5])
N = len(PARENTS)


def sample(verify, target=P, fixed=None):
    """Three tokens, from random drafts that often repeat a sibling, or from `fixed` ones."""

    def one_round(context, rng):
        # Drafts that resemble the target would hide a bias towards them.
        tokens = np.tile(fixed, (B, 1)) if fixed else rng.choice(3, (B, N), p=[0.6, 0.35, 0.05])
        tokens[:, 0] = context[:, 1]
        before = np.where(PARENTS >= 0, tokens[:, PARENTS], context[:, :1])
        return verify(tokens, target[before, tokens], rng.random((B, N + 1), np.float32))

    return generate(one_round, B)


def ours(tokens, probs, uniforms, **options):
    parents = np.tile(PARENTS, (B, 1))
    return verify_tree_sampling(tokens, parents, probs, uniforms=uniforms, **options).tokens


def one_level(mistake):
    """The rule for the root's two children, after which the round ends."""

    def verify(tokens, probs, uniforms):
        rows, p, children = np.arange(B)[:, None], probs[:, 0].copy(), tokens[:, 1:3]
        chances = p[rows, children]
        if mistake != "duplicate siblings":
            chances[:, 1] *= children[:, 0] != children[:, 1]
        if mistake == "siblings not renormalised":
            passes = uniforms[:, :2] < chances
        else:
            passes = uniforms[:, :1] < chances.cumsum(1)
        p[rows, children] = 0
        coin = uniforms[:, 0 if mistake == "one coin for the last draw too" else -1]
        drafted = children[rows[:, 0], passes.argmax(1)]
        return np.where(passes.any(1), drafted, pick(p, coin))[:, None]

    return verify


def one(tokens, parents, probs, uniforms):
    """One request of three nodes."""
    probs, uniforms = np.broadcast_to(probs, (1, 3, 3)), np.broadcast_to(uniforms, (1, 4))
    return lists(verify_tree_sampling([tokens], [parents], probs, uniforms=uniforms * 1.0))[0]


def test_worked_example():
    probs = [[0.5, 0.3, 0.2], [0.1, 0.1, 0.8], [0.6, 0.2, 0.2]]
    for coin, tokens in (0.4, [0, 2]), (0.7, [1, 0]), (0.9, [2]):
        assert one([9, 0, 1], [-1, 0, 0], probs, [coin, 0, 0, 0.5]) == tokens


@pytest.mark.parametrize("max_depth", [None, 1])
def test_matches_the_oracle(max_depth):
    batch, nodes, rng = 400, 9, np.random.default_rng(0)
    tokens, parents, probs, uniforms = random_trees(0, batch, nodes, 4)
    wild = rng.random((2, batch, nodes)) < 0.05
    tokens = np.where(wild[0], rng.choice([-1, -4, 4, 2**32], tokens.shape), tokens)
    parents = np.where(wild[1], rng.choice([-2, 8, 9, 2**32], tokens.shape), parents)
    valid = rng.random((batch, nodes)) < 0.9
    single, acc = rng.choice([0, 0.4, 1, 1], (2, batch))
    options = {"threshold_single": single, "threshold_acc": acc, "max_depth": max_depth}
    got = verify_tree_sampling(tokens, parents, probs, uniforms=uniforms, valid=valid, **options)
    for b, (emitted, path) in enumerate(zip(lists(got), np.asarray(got.path), strict=True)):
        children = [{} for _ in range(nodes)]
        for node in range(1, nodes):
            if valid[b, node] and 0 <= parents[b, node] < node and 0 <= tokens[b, node] < 4:
                children[parents[b, node]].setdefault(tokens[b, node], node)
        children = [by_token.values() for by_token in children]
        wanted = walk_oracle(
            tokens[b], children, probs[b], uniforms[b], len(path), single[b], acc[b]
        )
        assert (emitted, path[: len(emitted)].tolist()) == (wanted if valid[b, 0] else ([], []))


def test_first_three_tokens_follow_the_target():
    assert_follows(sample(ours), first_three(P))


@pytest.mark.parametrize(
    "mistake", ["siblings not renormalised", "duplicate siblings", "one coin for the last draw too"]
)
def test_the_same_test_fails_on_a_wrong_rule(mistake):
    assert_follows(sample(one_level(None)), first_three(P))
    assert_differs(sample(one_level(mistake)), first_three(P))


@pytest.mark.parametrize("threshold", ["threshold_single", "threshold_acc"])
def test_a_lower_threshold_changes_the_output(threshold):
    assert_differs(sample(lambda *inputs: ours(*inputs, **{threshold: 0.4})), first_three(P))


def test_siblings_are_renormalised():
    p, drafts = np.broadcast_to(np.float32([0.5, 0.3, 0.2]), P.shape), [0, 0, 1, 0, 1, 1, 2]
    assert_follows(sample(ours, p, drafts), first_three(p))
    wrong = sample(one_level("siblings not renormalised"), p, drafts)
    assert_follows(wrong[:, 0], [0.5, 0.15, 0.35])


def test_extreme_uniforms_stay_within_the_support():
    assert one([0, 0, 0], [-1, 0, 1], [0, 0.7, 0.3], 0) == [1]
    assert one([0, 0, 2], [-1, 0, 0], [0.3, 0.7, 0], BELOW_ONE) == [1]


def test_children_that_hold_all_the_mass_never_leave_an_impossible_token():
    probs = np.random.default_rng(0).random((B, N, 3), np.float32) * np.float32([1, 1, 0])
    tokens = ours(np.tile([0, 0, 1, 0, 0, 1, 0], (B, 1)), probs, np.full((B, N + 1), BELOW_ONE))
    # Rounding leaves some sums short of the coin, so that both children are rejected.
    assert (tokens[:, 1] == -1).any() and np.isin(tokens[:, 0], [0, 1]).all()


@pytest.mark.parametrize("bad", [[1, np.nan, 0], [0, 0, 0], [np.inf, 0, 0], [1.5, -0.5, 0]])
def test_a_broken_row_ends_the_list_only_if_reached(bad):
    zero = [1.0, 0, 0]
    assert one([0, 0, 0], [-1, 0, 1], [bad, zero, zero], 0.5) == [-1]
    assert one([0, 0, 0], [-1, 0, 1], [zero, bad, zero], 0.5) == [0, -1]
    assert one([0, 0, 0], [-1, 0, 1], [zero, zero, bad], 0.5) == [0, 0, -1]
    assert one([0, 1, 0], [-1, 0, 0], [zero, bad, zero], 0.5) == [0, 0]


def test_under_jit_and_vmap_with_x64_counts_and_bfloat16():
    tokens, parents, probs, coins = random_trees(1, 400, 9, 4)
    probs, counts = probs.astype(jnp.bfloat16), np.arange(400) % 11
    valid = np.arange(9) < counts[:, None]
    wanted = verify_tree_sampling(tokens, parents, np.float32(probs), uniforms=coins, valid=valid)

    def verify(tokens, parents, probs, coins, counts, threshold):
        options = {"uniforms": coins, "valid": counts, "threshold_acc": threshold}
        return verify_tree_sampling(tokens, parents, probs, **options)

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        inputs = (x.reshape(2, 200, *x.shape[1:]) for x in (tokens, parents, probs, coins, counts))
        got = jax.jit(jax.vmap(verify))(*inputs, np.ones(2))
    assert lists(np.concatenate(np.asarray(field)) for field in got) == lists(wanted)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"uniforms": [[0.5]]}, ValueError, r"uniforms must have shape \[B=1, 2\]"),
        ({"target_probs": [[[1]]]}, TypeError, "target_probs must hold floats"),
        ({"threshold_acc": 1.5}, ValueError, "threshold_acc must be from 0 to 1, got 1.5"),
        ({"threshold_single": np.nan}, ValueError, "threshold_single must be from 0 to 1"),
        ({"threshold_single": [1, 1]}, ValueError, "threshold_single must have shape"),
        ({"threshold_acc": None}, TypeError, "threshold_acc must be a number"),
        ({"max_depth": -1}, ValueError, "max_depth must be from 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    defaults = {"target_probs": [[[1.0]]], "uniforms": [[0.5, 0.5]]}
    with pytest.raises(error, match=message):
        verify_tree_sampling([[0]], [[-1]], **(defaults | change))
