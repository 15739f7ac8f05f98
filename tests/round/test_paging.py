"""A pool that runs short delays requests, and changes nothing else."""

import jax
import numpy as np
import pytest
from support.accelerator import tracing_for
from support.serving_cases import CAPACITY, FOLLOWER, TOY, PagedToy, owned_pages
from support.toys import decode, outputs

import specjax
from specjax import Sampling, Status, rules
from specjax._engine.generate import jitted_step

pytestmark = pytest.mark.thorough

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [2, 7], list(range(19)), [8] * 7]
BUDGETS = [30, 25, 20, 35]


def run_out(target, state):
    """A loop of one's own. Returns the end, what `info` streamed, and what happened on the way."""
    streamed, happened = outputs(state.result()), set()
    while (running := np.array(state.status) == Status.RUNNING).any():
        state, info = jitted_step(target, FOLLOWER, state)
        count, nodes = np.array(info.count), np.array(info.tree.valid).sum(1)
        assert count.any() or (np.array(state.status)[running] == Status.OUT_OF_PAGES).any()
        for text, tokens, n in zip(streamed, np.array(info.tokens), count, strict=True):
            text += tokens[:n].tolist()
        resident, going = (
            np.array(state.progress.resident),
            np.array(state.status) == Status.RUNNING,
        )
        happened |= {"preempted"} if (going & ~resident).any() else set()
        happened |= {"waited"} if (going & resident & (count == 0)).any() else set()
        happened |= {"smaller tree"} if (going & (nodes == 1)).any() else set()
        owned_pages(target, state.cache)
    assert not owned_pages(target, state.cache).any()
    return state, streamed, happened


def start(target, prompts=PROMPTS, budgets=BUDGETS):
    options = {"max_new_tokens": budgets, "capacity": CAPACITY, "adaptive": False}
    return specjax.init(target, FOLLOWER, prompts, **options)


@pytest.mark.parametrize(
    ("page_size", "backend"), [(1, "cpu"), (3, "cpu"), (4, "cpu"), (16, "cpu"), (4, "gpu")]
)
def test_every_kind_of_pressure_leaves_the_output_alone(page_size, backend):
    expected = [decode(TOY, *request) for request in zip(PROMPTS, BUDGETS, strict=True)]
    happened = set()
    for slots in (48, 57, 64, 80, 100):
        target = PagedToy.make(slots, page_size)
        with tracing_for(backend):
            state, streamed, events = run_out(target, start(target))
        assert streamed == outputs(state.result()) == expected
        happened |= events
    assert happened == {"preempted", "waited", "smaller tree"}


def test_a_pool_with_room_costs_nothing():
    target = PagedToy.make(192, 4)
    state, _, happened = run_out(target, start(target))
    assert not happened & {"preempted", "waited"}
    assert state.progress.rounds.tolist() == [-(-(budget - 1) // 4) for budget in BUDGETS]


def test_requests_do_not_take_turns_to_be_read_again():
    roomy, tight = PagedToy.make(192, 4), PagedToy.make(48, 4)
    least, read = (int(run_out(target, start(target))[0].cache.read) for target in (roomy, tight))
    assert least < read < 2 * least


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_request_that_the_whole_pool_cannot_hold_ends_alone(page_size):
    target, budgets = PagedToy.make(16, page_size), [30, 10, 5, 10]
    result = run_out(target, start(target, budgets=budgets))[0].result()
    full, length = Status.OUT_OF_PAGES, Status.LENGTH
    assert result.status.tolist() == [full, length, full, length]
    # The pending token needs no slot, so a request can hold one token more than the pool.
    assert outputs(result) == [
        decode(TOY, *request) for request in zip(PROMPTS, [6, 10, 0, 10], strict=True)
    ]
    with pytest.raises(RuntimeError, match=r"OUT_OF_PAGES in rows \[0, 2\] .*more pages"):
        result.raise_for_status()


@pytest.mark.long
def test_generate_under_a_rule_that_lets_drafts_decide():
    def generate(slots):
        result = specjax.generate(
            PagedToy.make(slots, 4),
            FOLLOWER,
            PROMPTS,
            max_new_tokens=BUDGETS,
            capacity=CAPACITY,
            sampling=Sampling(0.8, frequency_penalty=0.2),
            key=jax.random.key(0),
            rule=rules.Rejection(),
        )
        assert result.lengths.tolist() == BUDGETS
        return outputs(result), result.rounds.tolist()

    assert generate(48) == generate(64) == generate(192)


def test_a_dense_target_has_no_page_stage():
    def program(target):
        state = jax.eval_shape(lambda: start(target))
        return jax.jit(specjax.step).lower(target, FOLLOWER, state).as_text(debug_info=True)

    assert "/pages/" in program(PagedToy.make(48, 4))
    assert "/pages/" not in program(TOY)
