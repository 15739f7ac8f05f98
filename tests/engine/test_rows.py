"""Admitting requests into a running state, and releasing them."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from support.serving_cases import (
    CAPACITY,
    FOLLOWER,
    OPENER,
    ROWS,
    TOY,
    VOCAB,
    PagedToy,
    alone,
    owned_pages,
    request,
)
from support.serving_checks import SETTINGS, Pool, Serving, only
from support.toys import Toy, decode, outputs

import specjax
from specjax import Request, Setup, Status, drafters, rules
from specjax._drafting import reset
from specjax._engine.generate import jitted_step
from specjax._util.records import record

pytestmark = pytest.mark.thorough


def empty_rows(target):
    state = specjax.init_rows(target, FOLLOWER, ROWS, capacity=CAPACITY, logprobs=1)
    state = specjax.admit(target, FOLLOWER, state, 0, OPENER)
    return specjax.release(target, FOLLOWER, state, only(0))


class OnAToy(Serving):
    """Every option, and pools of any size. The toy has an allocator of its own."""

    drafter, most_rounds = FOLLOWER, 6
    request = staticmethod(request)

    @stateful.initialize(page_size=st.sampled_from([1, 3, 4, 16]), slots=st.sampled_from([48, 64]))
    def begin(self, page_size, slots):
        self.target = PagedToy.make(slots, page_size)
        self.state = empty_rows(self.target)

    def pools(self):
        owned = owned_pages(self.target, self.state.cache)
        return [Pool(owned, int(self.target.page_size), most=CAPACITY)]

    def alone(self, seed):
        return alone(seed)


TestOnAToy = OnAToy.TestCase
TestOnAToy.settings = SETTINGS


def test_admission_leaves_nothing_of_the_last_request():
    target = PagedToy.make(192, 4)
    clean = empty_rows(target)
    used = clean
    for row, seed in enumerate([1, 3, 7]):
        used = specjax.admit(target, FOLLOWER, used, row, request(seed))
    for _ in range(3):
        used, _ = jitted_step(target, FOLLOWER, used)
    before = jax.tree.map(np.array, used)
    clean, used = (specjax.admit(target, FOLLOWER, s, 1, request(4)) for s in (clean, used))

    def rows(state, which):
        own = dataclasses.replace(
            state, cache=None, tree_budget=None, draft=state.draft["total"][0]
        )
        return jax.tree.map(lambda leaf: np.array(leaf)[which], own)

    chex.assert_trees_all_equal(rows(used, 1), rows(clean, 1))
    chex.assert_trees_all_equal(rows(used, [0, 2]), rows(before, [0, 2]))
    # It has ROWS entries, but it is no request's.
    assert (used.draft["seen"] == before.draft["seen"] + len(request(4).prompt)).all()


def test_admission_under_jit_into_a_state_from_init():
    @jax.jit
    def admit(state, row, prompt, length):
        return specjax.admit(TOY, None, state, row, Request(prompt, 9, prompt_length=length))

    state = specjax.init(TOY, None, [[3, 1], [4]], max_new_tokens=[5, 0], eos_token_ids=[2])
    prompt = np.array([7, 8, 99])
    admitted = admit(state, 1, prompt, 2)
    assert admitted.status.tolist() == [Status.RUNNING] * 2
    assert outputs(admitted.result()) == [decode(TOY, [3, 1], 1), decode(TOY, [7, 8], 1)]
    for length in (3, 4, 0):
        assert admit(state, 1, prompt, length).status.tolist() == [0, Status.INVALID_INPUT]
    for row in (-1, 2):
        chex.assert_trees_all_equal(admit(state, row, prompt, 2).text, state.text)


@pytest.mark.parametrize("isolated", [False, True])
def test_what_recycle_has_learned_survives_unless_it_could_change_an_output(isolated):
    drafter = drafters.Merge(drafters.Recycle(), drafters.DraftModel(TOY))
    setup = Setup(2, 16, VOCAB, 8, None, isolated=isolated)

    @jax.jit
    def after_reset():
        used = jax.tree.map(jnp.ones_like, drafter.init(setup))
        recycle, model = reset(drafter, used, jnp.array([False, True]), setup).parts
        return recycle.tables.table[:, 0, 0], recycle.request, model.logits[:, 0]

    tables, request, logits = after_reset()
    assert tables.tolist() == ([1, 0] if isolated else [1])
    assert request.tolist() == logits.tolist() == [1, 0]


@pytest.mark.long
def test_the_batch_does_not_cut_the_prompt_where_drafts_decide_the_tokens():
    @record
    class Counter:
        nodes = 2

        def init(self, setup):
            return jnp.zeros(setup.batch, jnp.int32)

        def observe(self, passes, seen):
            return passes + (seen.count > 0)

        def propose(self, passes, context):
            raise NotImplementedError

    def passes(batch):
        options = {"sampling": specjax.Sampling(), "rule": rules.Rejection(), "max_new_tokens": 2}
        return specjax.init(Toy.make(), Counter(), [[1] * 70] * batch, **options).draft.tolist()

    assert passes(32) == passes(1) * 32


def test_a_drafter_whose_rows_cannot_be_told_apart_must_reset_itself():
    @record
    class Flat:
        def init(self, setup):
            return np.zeros(3 * setup.batch)

    with pytest.raises(TypeError, match=r"Flat's state .* reset\(state, rows\)"):
        reset(Flat(), np.ones(6), np.array([True, False]), Setup(2, 16, VOCAB, 8, None))


def test_each_request_brings_its_rules_values():
    toy, forcing = Toy.make(), rules.TeacherForcing
    state = specjax.init_rows(toy, None, 1, capacity=8, rule=forcing([[]]))
    for reference in ([9], [11]):
        state = specjax.admit(toy, None, state, 0, Request([3], 1, rule=forcing([reference])))
        result = state.result()
        assert (outputs(result), result.own_tokens.tolist()) == ([reference], [decode(toy, [3], 1)])
    with pytest.raises(ValueError, match="TeacherForcing has values for each request"):
        specjax.admit(toy, None, state, 0, Request([3], 1))


def test_bad_arguments_leave_the_state_as_it_was():
    target = PagedToy.make(192, 4)
    state = empty_rows(target)
    for drafter, row, one, message in [
        (FOLLOWER, ROWS, request(0), "row must be from 0 to 2, got 3"),
        (FOLLOWER, 0, [1, 2], "must be a specjax.Request, got list"),
        (FOLLOWER, 0, Request([1], 1, until=bool), "until is for generate_many"),
        (None, 0, request(0), "drafter must be the Follower"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            specjax.admit(target, drafter, state, row, one, donate=True)
    assert state.status.tolist() == [Status.EMPTY] * ROWS
