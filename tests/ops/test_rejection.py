import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.distributions import assert_differs, assert_follows, joint
from support.sampling_cases import (
    BELOW_ONE,
    chain_oracle,
    first_three,
    generate,
    language,
    lists,
    pick,
)

from specjax.ops import SparseProbs, verify_block, verify_rejection

pytestmark = pytest.mark.thorough

# The residual must hold two tokens, in shares that depend on its scale, or mistakes go unseen.
P, Q = language(), language([0.6, 0.35, 0.05])
# Compiling is what takes the time, so nearly every call has these sizes.
B, K, V = 20_000, 3, 3
LENGTHS = np.resize([0, 1, 2, 2, 3, 3, 3, 3], B)
NAN = np.nan

rules = pytest.mark.parametrize("rule", [verify_rejection, verify_block])
forms = pytest.mark.parametrize("form", ["dense", "sparse", "sparse draft"])


def sparse(probs):
    """Out of order, with token 0 split in two, and with padding that holds rubbish."""
    half = probs[..., 0] / 2
    values = np.stack([probs[..., 2], half, half + NAN, probs[..., 1], half], -1)
    return SparseProbs(values, np.broadcast_to([2, 0, -1, 1, 0], values.shape))


def call(rule, drafts, q, p, form="dense", **options):
    q = q if form == "dense" or q is None else sparse(q)
    return rule(drafts, q, sparse(p) if form == "sparse" else p, **options)


def one(rule, drafts, q, p, uniforms, form="dense", **options):
    """One request of at most K drafts. A single row stands for all."""

    def filled(rows, size):
        rows = np.atleast_2d(np.float32(rows))
        return np.broadcast_to(rows[np.arange(size).clip(max=len(rows) - 1)], (B, size, V))

    size, spare = len(drafts), [0] * (K - len(drafts))
    uniforms = np.broadcast_to(uniforms, 2 * size + 1)
    uniforms = [*uniforms[:size], *spare, *uniforms[size:-1], *spare, uniforms[-1]]
    accepted = call(
        rule,
        np.tile([*drafts, *spare], (B, 1)),
        filled(q, K),
        filled(p, K + 1),
        form,
        uniforms=np.tile(np.float32(uniforms), (B, 1)),
        **({"lengths": np.full(B, size)} | options),
    )
    return lists(np.asarray(field)[:4] for field in accepted)[0]


def chains(context, rng, target=P, drafter=Q):
    """Drafts drawn from `drafter`, its rows, and the target's."""
    text = context
    for _ in range(K):
        text = np.c_[text, pick(drafter[text[:, -2], text[:, -1]], rng.random(len(text)))]
    return text[:, 2:], drafter[text[:, :-2], text[:, 1:-1]], target[text[:, :-1], text[:, 1:]]


def everywhere(row):
    return np.broadcast_to(np.float32(row), (V, V, V))


def sample(rule, target=P, drafter=Q, form="dense", claimed=lambda q, drafts: q):
    def one_round(context, rng):
        drafts, q, p = chains(context, rng, target, drafter)
        options = {"uniforms": rng.random((B, 2 * K + 1)), "lengths": LENGTHS}
        return call(rule, drafts, claimed(q, drafts), p, form, **options).tokens

    return generate(one_round, B)


def sample_oracle(target=P, drafter=Q, lengths=LENGTHS, **options):
    def one_round(context, rng):
        inputs = chains(context, rng, target, drafter)
        return chain_oracle(*inputs, rng.random((B, 2 * K + 1)), lengths, **options)

    return generate(one_round, B)


@rules
@forms
def test_worked_example(rule, form):
    q, p = [0.6, 0.3, 0.1], [[0.2, 0.5, 0.3], [0.5, 0.25, 0.25]]
    assert one(rule, [0], q, p, [0.5, 0.4, 0.9], form) == [1]
    assert one(rule, [0], q, p, [0.25, 0.4, 0.9], form) == [0, 2]


@rules
@forms
def test_matches_the_oracle(rule, form):
    rng = np.random.default_rng(3)
    target = P * (P > 0.23)
    drafts, q, p = chains(rng.integers(V, size=(B, 2)), rng, target / target.sum(-1)[..., None])
    uniforms = rng.random((B, 2 * K + 1), np.float32)
    lengths, budget = rng.integers(K + 1, size=B), rng.integers(-1, K + 3, size=B)
    got = call(rule, drafts, q, p, form, uniforms=uniforms, lengths=lengths, budget=budget)
    wanted = chain_oracle(drafts, q, p, uniforms, lengths, block=rule is verify_block)
    wanted = np.where(np.arange(K + 1) < budget[:, None], wanted, -1)
    np.testing.assert_array_equal(got.tokens, wanted)
    np.testing.assert_array_equal(got.count, (wanted >= 0).sum(1))
    np.testing.assert_array_equal(got.path, np.where(wanted >= 0, np.arange(K + 1), -1))


@rules
@forms
def test_first_three_tokens_follow_the_target(rule, form):
    assert_follows(sample(rule, form=form), first_three(P))


@pytest.mark.parametrize(
    ("block", "mistake"),
    [
        *[
            (block, mistake)
            for block in (False, True)
            for mistake in (
                "residual subtracts q at one token",
                "no residual",
                "one uniform tests and draws",
            )
        ],
        (True, "token-wise residual"),
    ],
)
def test_the_same_test_fails_on_a_wrong_rule(block, mistake):
    assert_follows(sample_oracle(block=block), first_three(P))
    assert_differs(sample_oracle(block=block, mistake=mistake), first_three(P))


@rules
def test_residual_subtracts_all_of_q(rule):
    p, q = everywhere([0.2, 0.3, 0.5]), everywhere([0.6, 0.3, 0.1])
    assert_follows(sample(rule, p, q), first_three(p))
    wrong = sample_oracle(p, q, mistake="residual subtracts q at one token")
    assert_follows(wrong[:, 0], [0.2, 0.45, 0.35])


def test_argmax_draft_is_one_hot_not_its_softmax():
    rule = verify_rejection
    p, argmax = everywhere([0.6, 0.4, 0]), everywhere([1, 0, 0])
    assert_follows(sample(rule, p, argmax, claimed=lambda q, _: None), first_three(p))
    wrong = sample(rule, p, argmax, claimed=lambda q, _: q * 0 + np.float32([0.8, 0.2, 0]))
    assert_differs(wrong, first_three(p))


@rules
def test_q_is_taken_after_top_k(rule):
    p, top_two = everywhere([0.3, 0.3, 0.4]), everywhere([0.625, 0.375, 0])
    unnormalised = sample(rule, p, top_two, "sparse draft", lambda q, _: q * np.float32(0.8))
    assert_follows(unnormalised, first_three(p))
    wrong = sample(rule, p, top_two, claimed=lambda q, _: q * 0 + np.float32([0.5, 0.3, 0.2]))
    assert_differs(wrong, first_three(p))


def test_block_verification_accepts_more():
    rng = np.random.default_rng(0)
    p, q = everywhere([1 / 3, 2 / 3, 0]), everywhere([2 / 3, 1 / 3, 0])
    inputs = chains(np.zeros((B, 2), int), rng, p, q)
    options = {"uniforms": rng.random((B, 2 * K + 1)), "lengths": np.full(B, 2)}
    for rule, mean in (verify_block, 11 / 9), (verify_rejection, 10 / 9):
        assert np.mean(rule(*inputs, **options).count) - 1 == pytest.approx(mean, abs=0.02)


def test_block_residual_is_scaled():
    p, q = everywhere([0.3, 0.3, 0.4]), everywhere([0.7, 0.2, 0.1])
    assert_follows(sample(verify_block, p, q), first_three(p))
    wrong = sample_oracle(p, q, block=True, mistake="token-wise residual", lengths=np.full(B, 2))
    assert (wrong[:, :2] == [0, 2]).all(1).mean() == pytest.approx(0.1075, abs=0.006)


def test_a_million_draws_from_bfloat16_probabilities():
    samples, vocab, rng = 1_000_000, 8, np.random.default_rng(0)
    probs = np.exp(rng.normal(size=(2, vocab)).astype(jnp.bfloat16).astype(float) / 0.7)
    p, q = (probs / probs.sum(1, keepdims=True)).astype(jnp.bfloat16)
    exact = p.astype(float) / p.astype(float).sum()
    drafts = pick(q.astype(float)[None], rng.random(samples))[:, None]
    rows = np.tile(q, (samples, 1, 1)), np.tile(p, (samples, 2, 1))
    uniforms = rng.random((samples, 3), np.float32)
    assert_follows(verify_rejection(drafts, *rows, uniforms=uniforms).tokens[:, 0], exact)
    # Drawn in bfloat16, and verified in float32.
    coarse = pick(q[None], rng.random(samples).astype(jnp.bfloat16))[:, None]
    assert_differs(verify_rejection(coarse, *rows, uniforms=uniforms).tokens[:, 0], exact)


@rules
@forms
def test_extreme_uniforms_stay_within_the_support(rule, form):
    q = [0.5, 0.3, 0.2]
    assert one(rule, [0], q, [0, 0.7, 0.3], 0, form) == [1]
    assert one(rule, [0], q, [0.1, 0.9, 0], BELOW_ONE, form) == [1]
    assert one(rule, [], q, [0.3, 0.7, 0], BELOW_ONE, form) == [1]
    assert one(rule, [0, 1, 2], q, q, BELOW_ONE, form) == [0, 1, 2, 2]


@rules
@forms
@pytest.mark.parametrize("wild", [-1, V, 2**32])
def test_a_wild_draft_is_rejected(rule, form, wild):
    even = [0.25, 0.25, 0.5]
    assert one(rule, [1, wild, 1], even, even, [0, 0, 0, 0, 0.9, 0, 0], form) == [1, 2]


@rules
@pytest.mark.parametrize(
    ("form", "bad"),
    [
        ("dense", [0.5, NAN, 0.5]),
        ("sparse", [0.5, NAN, 0.5]),
        ("sparse draft", [0, 0, 0]),
        ("dense", [np.inf, 0, 0]),
        ("dense", [1.5, -0.5, 0]),
    ],
)
def test_a_broken_target_row_ends_the_list_only_if_reached(rule, form, bad):
    q, likes, refuses = [1, 0, 0], [1, 0, 0], [0, 1, 0]
    assert one(rule, [0, 0], q, [bad, likes], 0.5, form) == [-1]
    assert one(rule, [0, 0], q, [likes, bad, likes], 0.5, form) == [0, -1]
    assert one(rule, [0, 0], q, [likes, likes, bad], 0.5, form) == [0, 0, -1]
    assert one(rule, [0, 0], q, [refuses, bad], 0.5, form) == [1]
    assert one(rule, [0], q, [likes, likes, bad], 0.5, form) == [0, 0]
    assert one(rule, [0, 0], q, [likes, bad], 0.5, form, budget=np.ones(B, int)) == [0]


@rules
@forms
@pytest.mark.parametrize("fault", ["nan", "zero at the draft"])
def test_a_broken_draft_row_biases_nothing(rule, form, fault):
    def claimed(q, drafts):
        broken = q.copy()
        if fault == "nan":
            broken[..., 1] = NAN
        else:
            np.put_along_axis(broken, drafts[..., None], 0, -1)
        return np.where(np.random.default_rng(0).random((B, K, 1)) < 0.5, broken, q)

    target = P * (P > 0.23)
    target /= target.sum(-1, keepdims=True)
    assert_follows(sample(rule, target, form=form, claimed=claimed), first_three(target))


def test_keys_belong_to_requests():
    drafts, q, p = chains(np.zeros((B, 2), int), np.random.default_rng(0))
    key = jax.random.key(7)
    tokens = np.asarray(verify_rejection(drafts, q, p, key=key).tokens)
    assert_follows(tokens[:, 0], joint(lambda _: P[0, 0], 1))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(B, dtype=np.uint32)[::-1])
    for given in keys, jax.random.key_data(keys):
        reverse = verify_rejection(drafts[::-1], q[::-1], p[::-1], key=given)
        np.testing.assert_array_equal(reverse.tokens, tokens[::-1])


def test_under_jit_and_vmap_with_x64_and_wild_lengths():
    rule, rng = verify_block, np.random.default_rng(0)
    inputs = *chains(np.zeros((8, 2), int), rng), rng.random((8, 2 * K + 1))
    lengths = np.array([-5, 0, 1, 2, 3, 4, 2**40, -(2**40)])
    wanted = chain_oracle(*inputs, lengths.clip(0, K), block=True)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        mapped = jax.vmap(lambda d, q, p, u, n: rule(d, q, p, uniforms=u, lengths=n))
        got = jax.jit(mapped)(*(x.reshape(2, 4, *x.shape[1:]) for x in (*inputs, lengths)))
    assert all(field.dtype == np.int32 for field in got)
    np.testing.assert_array_equal(got.tokens.reshape(8, -1), wanted)


def test_no_drafts_at_all():
    p = np.float32([[[0.2, 0.5, 0.3]]])
    assert lists(verify_block(np.zeros((1, 0), int), p[:, :0], p, uniforms=[[0.3]])) == [[1]]


def test_sparse_sides_need_no_vocabulary():
    top = 2**31 - 1
    p = SparseProbs(np.full((1, 2, 2), 0.5), np.array([[[top, 9], [top - 1, 9]]]))
    assert lists(verify_rejection([[top]], None, p, uniforms=[[0.1, 0, 0.9]])) == [[top, top - 1]]


@rules
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"uniforms": None}, ValueError, "key and uniforms .* neither"),
        ({"key": np.zeros(2, np.uint32)}, ValueError, "key and uniforms .* both"),
        ({"uniforms": None, "key": 0}, TypeError, "key must be a JAX key"),
        ({"uniforms": None, "key": np.zeros((3, 2), np.uint32)}, ValueError, r"key .* got \[3\]"),
        ({"uniforms": [[0.5, 0.5]]}, ValueError, r"uniforms must have shape \[B=1, 3\]"),
        ({"uniforms": [[0.5, 1.0, 0.5]]}, ValueError, "uniforms .* below 1, got 1.0"),
        ({"target_probs": np.ones((1, 1, 3))}, ValueError, r"target_probs .* \[B=1, 2, V\]"),
        ({"draft_probs": np.ones((1, 1, 4))}, ValueError, r"draft_probs .* V=3\]"),
        ({"draft_probs": SparseProbs([[[1.0]]], [[[0.0]]])}, TypeError, "draft_probs.tokens"),
        ({"lengths": [2]}, ValueError, "lengths must be from 0 to 1, got 2"),
        ({"implementation": "cuda"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments_are_named(rule, change, error, message):
    defaults = {"draft_probs": None, "target_probs": np.ones((1, 2, 3)), "uniforms": [[0.5] * 3]}
    with pytest.raises(error, match=message):
        rule([[0]], **(defaults | change))
