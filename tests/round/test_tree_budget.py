"""The tree's size follows the cost of a pass and recent acceptance."""

import dataclasses

import jax
import numpy as np
import pytest
from support.toys import Scripted, Toy, decode, outputs

import specjax
from specjax import drafters
from specjax._util.records import record
from specjax.testing import BigramTarget

TOY = Toy.make(vocab_size=500)
TEXT = [7, *decode(TOY, [7], 400)]
CHAIN = {"parents": tuple(range(-1, 7)), "vocab_size": 500, "capacity": 420}
SLOW_PALLAS = pytest.mark.pallas(slow=True)
step = jax.jit(specjax.step)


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
    run = sizes(dataclasses.replace(TOY, skips_padding=skips_padding), [wrong] * 32 + [right] * 30)
    assert run[0] == 8
    assert run[5:32].count(1) == 24  # all but three probes
    assert run[-1] == 8


def test_a_dearer_pass_gets_a_smaller_tree():
    scripts = [Scripted.knowing([TEXT], 0.3, **CHAIN)] * 40
    flat, knee = specjax.Cost([1, 8], [1, 1.01]), specjax.Cost([1, 3, 8], [1, 1, 9])
    assert np.median(sizes(TOY, scripts, cost=flat)) == 8
    assert max(sizes(TOY, scripts, cost=knee)) == 3


def test_tune_gives_a_cost_that_generate_takes():
    cost = specjax.tune(dataclasses.replace(TOY, max_block=12, max_context=30))
    assert cost.nodes.tolist() == [1, 2, 4, 6, 8, 10, 12]
    assert (cost.seconds > 0).all()
    assert sizes(TOY, [Scripted.knowing([TEXT], **CHAIN)], cost=cost)[0] > 1


@pytest.mark.parametrize("implementation", ["xla", pytest.param("pallas", marks=SLOW_PALLAS)])
def test_a_compute_bound_batch_only_probes_until_most_have_ended(implementation):
    """Eight requests use up the cheap nodes. Seven end in round 9, but the next probe is in 16."""
    drafter, knee = Scripted.knowing([TEXT] * 8, **CHAIN), specjax.Cost([1, 8, 16], [1, 1, 3])
    options = {"cost": knee, "implementation": implementation}
    state = specjax.init(TOY, drafter, [[7]] * 8, max_new_tokens=[99] + [11] * 7, **options)
    asked, run = [], []
    for _ in range(18):
        asked.append(bool(state.tree_budget.wants_drafts))
        state, info = step(TOY, drafter, state)
        run.append(int(info.tree.valid.sum()))
    assert np.flatnonzero(asked).tolist() == [0, 16, 17]
    assert run == [8] * 10 + [1] * 6 + [8] * 2
    assert outputs(state.result()) == [TEXT[1:34]] + [TEXT[1:12]] * 7


@pytest.mark.parametrize("implementation", ["xla", pytest.param("pallas", marks=SLOW_PALLAS)])
@pytest.mark.parametrize(("padding", "size"), [(0.01, 12), (0.04, 1)])
def test_a_large_batch_pays_for_the_rows_that_have_ended(padding, size, implementation):
    """One request of 16 runs. 1, 8 and 12 right nodes cost 1, 1 + 256 p and 1 + 320 p."""
    target = record(type("Padded", (type(TOY),), {"_padding_cost": padding}))(TOY.table)
    drafter = Scripted.knowing([TEXT] * 16, **CHAIN | {"parents": tuple(range(-1, 11))})
    cost = specjax.Cost([1, 2], [1, 1])
    options = {"cost": cost, "implementation": implementation}
    state = specjax.init(target, drafter, [[7]] * 16, max_new_tokens=[99] + [1] * 15, **options)
    assert step(target, drafter, state)[1].tree.valid.sum() == size


@pytest.mark.parametrize("adaptive", [True, False])
def test_recycle_does_without_the_prompts_logits_only_in_a_large_adaptive_batch(adaptive):
    """After 3 comes 4, which the prompt's logits tell and its text does not."""
    target, drafter = BigramTarget.counting(), drafters.Recycle(2)
    options = {"adaptive": adaptive} | ({"cost": specjax.Cost([1, 2], [1, 1])} if adaptive else {})
    state = specjax.init(target, drafter, [[3, 9, 2]] * 8, max_new_tokens=3, **options)
    _, proposal = specjax.propose(target, drafter, state)
    assert proposal.tokens.tolist() == [[3, 9 if adaptive else 4]] * 8
