"""On `xla`, a built-in model's matmuls run only the nodes that the budget chose."""

import contextlib
import dataclasses
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from support.accelerator import tracing_for
from support.toys import Scripted, outputs

import specjax
from specjax import models

TESTS = Path(__file__).parents[1]
VALID = np.arange(8)[None] < np.array([[6], [0], [1], [1]])


def load(folder):
    return models.from_pretrained(TESTS / folder, dtype="float32", implementation="xla")


@pytest.mark.parametrize("folder", ["models/golden/llama", "drafters/golden/qwen3_5"])
def test_a_packed_pass_gives_the_same_results_for_less_arithmetic(folder):
    target, tokens = load(folder), np.random.default_rng(0).integers(0, 20, VALID.shape)
    parents = np.tile([-1, 0, 0, 1, 3, 2, 5, 6], (4, 1))
    block = specjax.Block.from_tree(tokens, parents, np.zeros(4, int), VALID)
    results, flops = [], []
    for mean in (None, 2):
        arguments = (
            target.init_cache(4, 8),
            dataclasses.replace(block, taps=(1,), _max_mean_nodes=mean),
        )
        program = jax.jit(type(target).forward).lower(target, *arguments).compile()
        output, _ = program(target, *arguments)
        results.append((output.logits, output.features))
        flops.append(program.cost_analysis()["flops"])
    chex.assert_trees_all_close(*results, atol=1e-4)
    assert flops[1] < 0.6 * flops[0]


@pytest.mark.long
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_request_that_is_copying_gets_its_neighbours_nodes(platform):
    target, prompts = load("models/golden/llama"), [[i + 1, 3] for i in range(4)]
    options = {"max_new_tokens": 99, "eos_token_ids": ()}
    plain = outputs(specjax.generate(target, None, prompts, **options))
    texts = [prompts[0] + plain[0]] + [[0] * 101] * 3
    drafter = Scripted.knowing(
        texts, parents=tuple(range(-1, 15)), vocab_size=target.vocab_size, capacity=128
    )
    cost = specjax.Cost([1, 16, 64], [1, 1.4, 4])
    with tracing_for("gpu") if platform == "gpu" else contextlib.nullcontext():
        state, step = (
            specjax.init(target, drafter, prompts, cost=cost, **options),
            jax.jit(specjax.step),
        )
        for _ in range(7):
            state, info = step(target, drafter, state)
    sizes = info.tree.valid.sum(1)
    assert sizes.sum() == 16 and sizes[0] >= 11
    for got, expected in zip(outputs(state.result()), plain, strict=True):
        assert got == expected[: len(got)]
