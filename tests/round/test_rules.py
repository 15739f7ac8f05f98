"""Every exact rule, in the whole round, against the enumerated distribution."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.distributions import assert_differs, assert_follows, joint
from support.toys import Bigram, Fixed, Scripted, counting, outputs

import specjax
from specjax import Sampling, Status, drafters, rules
from specjax._util.records import record

pytestmark = pytest.mark.thorough

P = np.array([[0.25, 0.5, 0.25], [0.2, 0.3, 0.5], [0.3, 0.45, 0.25]])
Q = np.array([[0.6, 0.35, 0.05], [0.55, 0.15, 0.3], [0.7, 0.1, 0.2]])
TARGET, DRAFT = (Bigram(jnp.log(jnp.asarray(table, jnp.float32))) for table in (P, Q))
REQUESTS = 8000
CHAIN = drafters.DraftModel(DRAFT, depth=2)
# Nodes 1 and 3 are siblings with one token.
TREE = Fixed(
    jnp.tile(jnp.array([0, 0, 1, 0, 0, 2]), (REQUESTS, 1)),
    jnp.tile(jnp.array([-1, 0, 0, 0, 1, 1]), (REQUESTS, 1)),
)
# The first token comes from the prompt's pass, so three more are tested with it.
EXPECTED = joint(lambda prefix: P[(0, *prefix)[-1]], 4)


def sample(drafter, rule, sampling=None):
    return specjax.generate(
        TARGET,
        drafter,
        np.zeros((REQUESTS, 1), int),
        max_new_tokens=4,
        capacity=5,
        sampling=sampling or Sampling(1.0),
        key=jax.random.key(1),
        rule=rule,
        adaptive=False,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("drafter", "rule"),
    [
        pytest.param(CHAIN, None, id="default"),
        pytest.param(CHAIN, rules.Rejection(), id="rejection"),
        pytest.param(CHAIN, rules.BlockVerification(), id="block"),
        pytest.param(TREE, rules.Rejection(), id="rejection of certain drafts"),
        pytest.param(TREE, rules.TargetOnly(), id="target only"),
    ],
)
def test_the_first_tokens_follow_the_target(drafter, rule):
    result = sample(drafter, rule)
    assert_follows(result.tokens, EXPECTED)
    assert result.accepted.mean() > 0.4


@pytest.mark.parametrize(
    ("rule", "mean"), [(rules.Rejection(), 10 / 9), (rules.BlockVerification(), 11 / 9)], ids=str
)
@pytest.mark.long
def test_how_many_of_two_drafts_are_accepted(rule, mean):
    target, draft = (
        Bigram(jnp.log(jnp.array([row] * 2))) for row in ([1 / 3, 2 / 3], [2 / 3, 1 / 3])
    )
    drafter = drafters.DraftModel(draft, depth=2)
    options = {"sampling": Sampling(1.0), "key": jax.random.key(0), "rule": rule, "capacity": 6}
    state = specjax.init(target, drafter, np.zeros((4000, 1), int), max_new_tokens=5, **options)
    assert jax.jit(specjax.step)(target, drafter, state)[1].count.mean() - 1 == pytest.approx(
        mean, abs=0.04
    )


@pytest.mark.long
def test_under_a_rule_batch_mates_change_nothing_even_with_recycle():
    anything = specjax.constraints.Automaton.from_transitions({0: {0: 0, 1: 0}}, [0])
    keys = jax.random.split(jax.random.key(3, impl="rbg"), 3)

    def generate(order, prompts):
        return outputs(
            specjax.generate(
                TARGET,
                drafters.Recycle(6),
                prompts,
                max_new_tokens=40,
                eos_token_ids=[2],
                sampling=Sampling(1.0, min_new_tokens=40),
                key=keys[np.array(order)],
                rule=rules.TargetOnly(),
                constraint=[anything if i else None for i in order],
            )
        )

    assert generate([0, 1], [[0], [1, 0, 1, 1]])[0] == generate([2, 0], [[0, 0, 0], [0]])[1]


@pytest.mark.long
def test_a_wrapper_runs_its_rule_and_traced_thresholds_are_checked():
    @jax.jit
    def generate(threshold):
        rule = rules.ForcedLength(2, rules.TargetOnly(threshold_single=threshold))
        options = {"sampling": Sampling(0.01), "key": jax.random.key(0), "rule": rule}
        return specjax.generate(
            counting(), Fixed.chain([7], [7]), [[0], [0]], max_new_tokens=3, **options
        )

    result = generate(jnp.array([1.0, -1.0]))
    assert outputs(result) == [[1, 7, 8], []]
    assert result.status[1] == Status.INVALID_INPUT


@pytest.mark.long
def test_penalties_truncation_and_greedy_rows_under_a_rule():
    def next_probs(prefix):
        weights = (
            P[(0, *prefix)[-1]] * np.exp(-0.6 * np.bincount(np.array(prefix, int), minlength=3))
        ) ** 2
        weights[np.argsort(-weights, stable=True)[2]] = 0
        return weights / weights.sum()

    sampling = Sampling(np.arange(REQUESTS).clip(max=1) / 2, top_k=2, frequency_penalty=0.6)
    tokens = sample(CHAIN, rules.BlockVerification(), sampling).tokens
    assert tokens[0].tolist() == [1, 2, 0, 1]
    assert_follows(tokens[1:], joint(next_probs, 4))


@record
class ArgmaxJudgedBySoftmax(Fixed):
    def propose(self, state, context):
        probs = jnp.broadcast_to(jnp.float32(Q[0]), (*self.tokens.shape, 3))
        return None, dataclasses.replace(super().propose(state, context)[1], probs=probs)


@pytest.mark.long
def test_the_test_has_teeth():
    assert_differs(
        sample(ArgmaxJudgedBySoftmax(TREE.tokens, TREE.parents), rules.Rejection()).tokens, EXPECTED
    )
    assert_differs(sample(TREE, rules.TargetOnly(threshold_acc=0.8)).tokens, EXPECTED)


def test_a_forced_length_emits_drafts_unchecked_until_the_budget_or_the_tree_ends():
    drafter = Fixed.chain([7, 3, 9], [7, -1, 9])
    result = specjax.generate(
        counting(), drafter, [[0], [0]], max_new_tokens=9, rule=rules.ForcedLength(3)
    )
    assert outputs(result) == [[1, 7, 3, 4, 7, 3, 4, 7, 8], [1]]
    assert result.status.tolist() == [Status.LENGTH, Status.NO_PATH]


def test_teacher_forcing_ends_the_round_at_the_first_difference():
    target, drafter = counting(), Scripted.knowing([range(12)] * 2)
    rule = rules.TeacherForcing([[1, 2, 9], [5]])
    state = specjax.init(target, drafter, [[0], [0]], max_new_tokens=8, rule=rule)
    state, info = jax.jit(specjax.step)(target, drafter, state)
    assert outputs(state.result()) == [[1, 2, 9], [5, 6]]
    assert state.result().own_tokens[:, :3].tolist() == [[1, 2, 3], [1, 6, -1]]
    assert info.own_token.tolist() == [3, 6]
    assert info.logits.argmax(1).tolist() == [3, 6]
    assert state.progress.committed.tolist() == [3, 2]
