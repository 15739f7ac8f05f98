"""The tree's size follows the cost of a pass and recent acceptance."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Fixed, Scripted, Toy, decode, outputs

import specjax
from specjax import drafters, models
from specjax._util.records import record
from specjax.testing import BigramTarget

TOY = Toy.make(vocab_size=500)
TEXT = [7, *decode(TOY, [7], 400)]
CHAIN = {"parents": tuple(range(-1, 7)), "vocab_size": 500, "capacity": 420}
SLOW_PALLAS = pytest.mark.pallas(slow=True)
step, propose = jax.jit(specjax.step), jax.jit(specjax.propose)


def sizes(target, scripts, **options):
    """The nodes run in each round, each round under its own drafter."""
    state, run = specjax.init(target, scripts[0], [[7]], max_new_tokens=400, **options), []
    for drafter in scripts:
        state, info = step(target, drafter, state)
        run.append(int(info.tree.valid.sum()))
    (emitted,) = outputs(state.result())
    assert emitted == TEXT[1 : 1 + len(emitted)]
    return run


@pytest.mark.parametrize("skips_padding", [True, False])
def test_the_tree_shrinks_to_the_root_probes_and_grows_again(skips_padding):
    wrong, right = (Scripted.knowing([TEXT], wrong, **CHAIN) for wrong in (1, 0))
    target, cost = (
        dataclasses.replace(TOY, skips_padding=skips_padding),
        specjax.Cost([1, 8], [1, 2]),
    )
    run = sizes(target, [wrong] * 32 + [right] * 40, cost=cost)
    assert run[0] == run[-1] == 8
    assert run[5:32] == [1] * 27


def test_a_dearer_pass_gets_a_smaller_tree():
    scripts = [Scripted.knowing([TEXT], 0.3, **CHAIN)] * 40
    flat, knee = specjax.Cost([1, 8], [1, 1.01]), specjax.Cost([1, 3, 8], [1, 1, 9])
    assert np.median(sizes(TOY, scripts, cost=flat)) == 8
    assert max(sizes(TOY, scripts, cost=knee)) == 3


@record
class LongSighted(Toy):
    """After 600 more tokens of context, each node costs as much as a whole pass did."""

    _context_cost = 0.0, 1 / 600


@pytest.mark.long
def test_a_longer_context_gets_a_smaller_tree():
    def drafts_run(target, length):
        prompt = [7] * length
        text = prompt + decode(TOY, prompt, 60)
        drafter = Scripted.knowing([text], 0.3, **CHAIN | {"capacity": 1100})
        options = {"max_new_tokens": 60, "capacity": 1100, "cost": specjax.Cost([1, 8], [1, 1.01])}
        padded = np.array([prompt + [0] * (1000 - length)], np.int32)
        result = specjax.generate(target, drafter, padded, prompt_lengths=[length], **options)
        assert outputs(result) == [text[length:]]
        return float(result.proposed[0] / result.rounds[0])

    target = LongSighted(**vars(TOY))
    assert drafts_run(target, 1000) < 4 < 6 < drafts_run(target, 300)


def test_tune_gives_a_cost_that_generate_takes():
    cost = specjax.tune(dataclasses.replace(TOY, max_block=12, max_context=30))
    assert cost.nodes.tolist() == [1, 2, 4, 6, 8, 10, 12]
    assert (cost.seconds > 0).all()
    assert sizes(TOY, [Scripted.knowing([TEXT], **CHAIN)], cost=cost)[0] > 1


@pytest.mark.parametrize("implementation", ["xla", pytest.param("pallas", marks=SLOW_PALLAS)])
@pytest.mark.long
def test_a_compute_bound_batch_drafts_once_most_have_ended(implementation):
    drafter, knee = Scripted.knowing([TEXT] * 8, **CHAIN), specjax.Cost([1, 8, 9], [1, 1, 2])
    options = {"cost": knee, "implementation": implementation}
    state = specjax.init(TOY, drafter, [[7]] * 8, max_new_tokens=[11] * 7 + [19], **options)
    run = []
    while state.running.any():
        state, info = step(TOY, drafter, state)
        run.append(info.tree.valid.sum(1).tolist())
    assert run == [[1] * 8] * 10 + [[0] * 7 + [8]]
    assert outputs(state.result()) == [TEXT[1:12]] * 7 + [TEXT[1:20]]


@pytest.mark.long
def test_each_request_is_calibrated_apart_and_a_new_one_starts_afresh():
    drafter, knee = (
        Scripted.knowing([TEXT, [0] * 400], **CHAIN),
        specjax.Cost([1, 9, 10], [1, 1, 2]),
    )
    state, request = (
        specjax.init_rows(TOY, drafter, 2, capacity=420, cost=knee),
        specjax.Request([7], 99),
    )
    for row in range(2):
        state = specjax.admit(TOY, drafter, state, row, request)
    for _ in range(2):
        state, info = step(TOY, drafter, state)
    assert info.tree.valid.sum(1).tolist() == [8, 1]
    state, info = step(TOY, drafter, specjax.admit(TOY, drafter, state, 1, request))
    assert info.tree.valid.sum(1).tolist() == [5, 4]


def test_a_fixed_batch_drafts_for_the_request_that_will_end_last():
    drafter, knee = Scripted.knowing([TEXT] * 2, **CHAIN), specjax.Cost([1, 9, 10], [1, 1, 2])
    state = specjax.init(TOY, drafter, [[7]] * 2, max_new_tokens=[20, 99], cost=knee)
    assert step(TOY, drafter, state)[1].tree.valid.sum(1).tolist() == [1, 8]


@pytest.mark.parametrize("seed", range(4))
def test_the_sizes_are_the_best_of_all(seed):
    rng, cost = np.random.default_rng(seed), specjax.Cost([1, 4, 15], [1, 1.1, 3.5])
    chances = -np.sort(-rng.random((3, 5), np.float32))
    drafter = Fixed(np.zeros((3, 5), int), np.tile(np.arange(-1, 4), (3, 1)), chances=chances)
    state = specjax.init(TOY, drafter, [[7]] * 3, max_new_tokens=9, cost=cost)

    def rate(sizes):
        tokens = sum(1 + own[1:size].sum() for own, size in zip(chances, sizes, strict=True))
        return tokens / np.interp(sum(sizes), cost.nodes, cost.seconds)

    best = max(itertools.product(range(1, 6), repeat=3), key=rate)
    assert tuple(step(TOY, drafter, state)[1].tree.valid.sum(1).tolist()) == best


@record
class Heavy(Toy):
    """A toy with weights that it never reads."""

    ballast: Any = None


def heavy(toy, megabytes):
    return Heavy(toy.table, ballast=jnp.zeros(megabytes << 20, jnp.int8))


@pytest.mark.parametrize(
    ("right", "megabytes", "last"), [(True, 4, 5), (True, 40, 1), (False, 16, 1)], ids=str
)
@pytest.mark.long
def test_a_draft_model_runs_only_where_it_pays_for_its_own_time(right, megabytes, last):
    model = TOY if right else dataclasses.replace(TOY, table=TOY.table[::-1])
    target, drafter = heavy(TOY, 40), drafters.DraftModel(heavy(model, megabytes))
    cost = specjax.Cost([1, 8], [1, 1.01])
    state = specjax.init(target, drafter, [[7]], max_new_tokens=99, cost=cost)
    for _ in range(8):
        before, (state, info) = state, step(target, drafter, state)
    assert info.tree.valid.sum() == last
    assert np.array_equal(before.draft.logits, state.draft.logits) == (last == 1)
    (emitted,) = outputs(state.result())
    assert emitted == TEXT[1 : 1 + len(emitted)]


def test_a_dearer_draft_model_goes_less_deep():
    def first_size(megabytes):
        target, drafter = heavy(TOY, 40), drafters.DraftModel(heavy(TOY, megabytes))
        cost = specjax.Cost([1, 8], [1, 1.01])
        state = specjax.init(target, drafter, [[7]], max_new_tokens=99, cost=cost)
        return step(target, drafter, state)[1].tree.valid.sum()

    assert first_size(4) > first_size(16) > 1


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("adaptive", [True, False])
def test_recycle_does_without_the_prompts_logits_only_if_adaptive(adaptive, batch):
    """After 3 comes 4, which the prompt's logits tell and its text does not."""
    target, drafter = BigramTarget.counting(), drafters.Recycle(2)
    options = {"adaptive": adaptive} | ({"cost": specjax.Cost([1, 2], [1, 1])} if adaptive else {})
    state = specjax.init(target, drafter, [[3, 9, 2]] * batch, max_new_tokens=3, **options)
    _, proposal = propose(target, drafter, state)
    assert proposal.tokens.tolist() == [[3, 9 if adaptive else 4]] * batch


def test_recycle_gets_the_prompts_logits_from_a_model_with_no_cache():
    table, drafter = BigramTarget.counting().table, drafters.Recycle(2)
    target = models.from_function(lambda table, tokens: table[tokens], table)
    state = specjax.init(target, drafter, [[3, 9, 2]], max_new_tokens=3)
    assert propose(target, drafter, state)[1].tokens.tolist() == [[3, 4]]
