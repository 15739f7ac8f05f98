"""A wrong draft cannot show in the output, so these look at the drafts themselves."""

import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Bigram, Fixed, counting, outputs

import specjax
from specjax import Context, drafters

pytestmark = pytest.mark.thorough


def context(*texts):
    padded = jnp.array([[*text, *[-1] * (16 - len(text))] for text in texts])
    return Context(padded, jnp.array(list(map(len, texts))), jnp.ones(len(texts), bool))


def test_lookup_copies_from_the_longest_then_latest_match_and_repeats():
    texts = [1, 2, 3, 4, 9, 2, 5, 6, 1, 2], [2, 7, 7, 7, 2, 8, 8, 8, 2], [5, 6, 5], [1, 2, 3]
    _, proposal = jax.jit(drafters.Lookup(4).propose)(None, context(*texts))
    assert proposal.tokens[:3, 1:].tolist() == [[3, 4, 9], [8, 8, 8], [6, 5, 6]]
    assert proposal.valid[:, 1].tolist() == [True, True, True, False]


CYCLE, RECYCLE = counting(50), drafters.Recycle(8)


def recycle(prompt, memory=None, target=CYCLE):
    sharp = Bigram(target.table * 10)
    return specjax.generate(
        sharp, RECYCLE, [prompt], max_new_tokens=41, memory=memory, adaptive=False
    )


def test_recycle_drafts_what_the_target_predicted_at_prompt_positions():
    # No token of the prompt is followed there by its successor, so no suffix match can help.
    result = recycle(list(range(49, -1, -1)))
    assert outputs(result) == [list(range(1, 42))]
    assert result.rounds[0] <= 24  # of 40


def test_recycle_starts_empty_unless_it_is_handed_its_memory():
    first = recycle([0])
    assert first.rounds[0] == recycle([0]).rounds[0] == 40
    assert recycle([0], first.memory).rounds[0] <= 10
    assert recycle([0], first.memory).rounds[0] <= 10  # the memory is not used up


def test_a_kept_result_holds_only_the_entries_in_use():
    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    state = specjax.init(CYCLE, RECYCLE, [[0, 1, 2]], max_new_tokens=41, adaptive=False)
    before = held()
    tracemalloc.start()
    results = [state.result() for _ in range(20)]
    on_host, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held() - before + on_host < 1e6
    assert state.memory.table.any()
    chex.assert_trees_all_equal(results[0].memory, state.memory)
    chex.assert_trees_all_equal(jax.jit(lambda result: result.memory)(results[0]), state.memory)


def test_recycle_matches_suffixes_where_the_targets_logits_are_broken():
    broken = Bigram(CYCLE.table.at[:].set(jnp.nan))
    state = specjax.init(
        broken, RECYCLE, [[1, 2, 3, 4, 5, 9, 1, 2]], max_new_tokens=41, adaptive=False
    )
    _, proposal = jax.jit(RECYCLE.propose)(state.draft, context([1, 2, 3, 4, 5, 9, 1, 2]))
    assert proposal.tokens[0, :2].tolist() == [2, 3]
    assert np.isfinite(proposal.chances).all()


def test_a_finished_request_teaches_recycle_nothing():
    state = specjax.init(CYCLE, RECYCLE, [[0, 0, 0]], max_new_tokens=1, adaptive=False)
    after, _ = jax.jit(specjax.step)(CYCLE, RECYCLE, state)
    chex.assert_trees_all_equal(state.result().memory, after.result().memory)


@pytest.mark.long
def test_recycle_ranks_under_the_targets_noise():
    # Four equally likely tokens follow each, so a blind guess is right one time in four.
    target = Bigram(jnp.where(jnp.eye(3).repeat(4, 0).repeat(4, 1) > 0, 0, -30.0))
    options = {"sampling": specjax.Sampling(1.0), "key": jax.random.key(0), "adaptive": False}
    result = specjax.generate(target, drafters.Recycle(2), [[0]] * 4, max_new_tokens=120, **options)
    assert result.accepted.sum() > 0.5 * result.rounds.sum()


def test_recycle_refuses_other_memory():
    with pytest.raises(TypeError, match="must be a Recycle's"):
        recycle([0], memory=(np.zeros(3),))


def test_a_warm_start_drafts_from_the_first_round():
    memory = RECYCLE.warm_up(Bigram(CYCLE.table * 10))
    assert recycle([0], memory).rounds[0] <= 14


def test_merge_shares_prefixes_and_ranks_by_chance():
    first = Fixed(
        jnp.array([[0, 2, 3, 4]]),
        jnp.array([[-1, 0, 1, 2]]),
        chances=jnp.array([[1, 0.5, 0.2, 0.1]]),
    )
    # Its last node is broken, and its third repeats its own second.
    second = Fixed(
        jnp.array([[0, 2, 2, 5, 3, 8]]),
        jnp.array([[-1, 0, 0, 1, 0, 5]]),
        chances=jnp.array([[1, 0.6, 0.1, 0.4, 0.15, 0.9]]),
    )
    merge = drafters.Merge(first, second)
    state = specjax.init(CYCLE, merge, [[0]], max_new_tokens=9, adaptive=False)
    _, proposal = jax.jit(specjax.propose)(CYCLE, merge, state)
    assert proposal.valid.sum() == 6
    assert proposal.tokens[0, :6].tolist() == [1, 2, 5, 3, 3, 4]
    assert proposal.parents[0, :6].tolist() == [-1, 0, 1, 1, 0, 3]


@pytest.mark.long
def test_merge_runs_any_drafters_and_carries_their_memory():
    target = Bigram(CYCLE.table * 10)
    merge = drafters.Merge(
        drafters.Lookup(3), drafters.DraftModel(target, depth=1), RECYCLE, nodes=9
    )

    def generate(memory):
        return specjax.generate(
            target, merge, [[0]], max_new_tokens=41, memory=memory, adaptive=False
        )

    first = generate(None)
    assert outputs(first) == [list(range(1, 42))]
    assert generate(first.memory).rounds[0] < 12 < first.rounds[0] <= 20
