"""EOS, budgets, capacity, stop sequences and faults, in the middle of an accepted run."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Bigram, Fixed, counting, outputs

import specjax
from specjax import Status

COUNTING = counting()
step = jax.jit(specjax.step)


def one_round(drafts, target=COUNTING, **options):
    """Every request has emitted 1, and is offered `drafts`."""
    drafter = Fixed.chain(*drafts)
    options = {"max_new_tokens": 20, "adaptive": False, "stop_sequences": []} | options
    state = specjax.init(target, drafter, [[0]] * len(drafts), **options)
    state, info = step(target, drafter, state)
    assert (state.progress.committed == state.lengths - 1).all()
    return state, [row[:n].tolist() for row, n in zip(info.tokens, info.count, strict=True)]


PERFECT = [[2, 3, 4]] * 4


@pytest.mark.parametrize("eos", [2, 3, 4, 5])
def test_nothing_follows_an_eos(eos):
    state, emitted = one_round(PERFECT, eos_token_ids=[11, eos])
    assert emitted[0] == list(range(2, eos + 1))
    assert state.status[0] == Status.EOS


def test_a_rejected_eos_ends_nothing():
    state, emitted = one_round([[2, 9, 10]] * 4, eos_token_ids=[9])
    assert emitted[0] == [2, 3]
    assert state.status[0] == Status.RUNNING


def test_budgets_are_never_overshot():
    state, emitted = one_round(PERFECT, max_new_tokens=[1, 2, 3, 10])
    assert list(map(len, emitted)) == [0, 1, 2, 4]
    assert state.status.tolist() == [Status.LENGTH] * 3 + [Status.RUNNING]


def test_padding_does_not_wrap_to_the_last_token():
    last = Bigram(jnp.zeros((12, 12)).at[:, 11].set(1))
    assert one_round([[-1, -1, -1]] * 4, last)[1][0] == [11]


def test_a_stop_sequence_spans_rounds_and_is_matched_in_the_output_only():
    stops = [[[9], [1, 2]], [[0, 1, 2]], [[3, 4, -1]], []]
    state, emitted = one_round(PERFECT, stop_sequences=stops)
    assert emitted == [[2], [2, 3, 4, 5], [2, 3, 4], [2, 3, 4, 5]]
    assert state.status.tolist() == [Status.STOP, Status.RUNNING] * 2
    assert state.result().accepted.tolist() == [1, 3, 3, 3]


def test_the_earliest_ending_wins_and_on_one_token_eos_then_stop_then_length():
    stops = [[[4]], [[3]], [[3]], [[4]]]
    state, emitted = one_round(
        PERFECT, eos_token_ids=[4], stop_sequences=stops, max_new_tokens=[4, 9, 3, 3]
    )
    assert list(map(len, emitted)) == [3, 2, 2, 2]
    assert state.status.tolist() == [Status.EOS, Status.STOP, Status.STOP, Status.LENGTH]


def test_nan_counts_only_where_a_token_is_chosen():
    broken = Bigram(COUNTING.table.at[3, 7].set(jnp.nan))
    drafts = [[2, 3, 4], [2, 8, 3], [2, 3, 4], [9, 3, 3]]
    state, emitted = one_round(drafts, broken, max_new_tokens=[9, 9, 3, 9])
    assert emitted == [[2, 3], [2, 3], [2, 3], [2]]
    assert state.status.tolist() == [Status.NON_FINITE, 0, Status.LENGTH, 0]
    with pytest.raises(RuntimeError, match=r"NON_FINITE in rows \[0\]"):
        state.result().raise_for_status()


def test_a_finished_request_no_longer_changes():
    state, _ = one_round(PERFECT, max_new_tokens=[2, 20, 20, 20])
    state = specjax.finish(state, np.array([True, True, False, False]))
    after, info = step(COUNTING, Fixed.chain(*PERFECT), state)
    assert info.count.tolist() == [0, 0, 1, 1]
    assert after.status.tolist() == [Status.LENGTH, Status.CANCELLED, 0, 0]
    for before, now in zip(*map(jax.tree.leaves, (state.result(), after.result())), strict=True):
        np.testing.assert_array_equal(before[:2], now[:2])


@pytest.mark.parametrize("how", ["capacity", "context"])
def test_a_budget_that_does_not_fit_ends_at_exactly_the_capacity(how):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Short(Bigram):
        max_context = 6

    target, options = (
        (Short(COUNTING.table), {}) if how == "context" else (COUNTING, {"capacity": 6})
    )
    prompts = [[0], [0] * 6, [0], [0]]
    result = specjax.generate(
        target, Fixed.chain(*PERFECT), prompts, max_new_tokens=[9, 9, 5, 0], **options
    )
    assert outputs(result) == [[1, 2, 3, 4, 5], [], [1, 2, 3, 4, 5], []]
    assert result.status.tolist() == [Status.CACHE_FULL] * 2 + [Status.LENGTH] * 2
    assert result.tokens.shape == (4, 9)
