"""The tree's size follows the cost of a pass and recent acceptance."""

import dataclasses

import jax
import numpy as np
import pytest
from toys import Scripted, Toy, decode, outputs

import specjax

TOY = Toy.make(vocab_size=500)
TEXT = [7, *decode(TOY, [7], 400)]
CHAIN = {"parents": tuple(range(-1, 7)), "vocab_size": 500, "capacity": 420}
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
