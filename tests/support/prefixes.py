"""Tiny models, and what a prompt gives alone with no cache, for the tests of shared prefixes."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import specjax
from specjax import Sampling, _targets, drafters, models

TESTS, CAPACITY = Path(__file__).parents[1], 128
HYBRID = TESTS / "drafters/golden/qwen3_5"

_spying = jax.make_user_context(False)  # a part of `jit`'s cache key


@functools.cache
def load(name, implementation="ffi"):
    if name == "mtp":
        return drafters.from_pretrained(HYBRID, load("qwen3_5"))
    folder = HYBRID if name == "qwen3_5" else TESTS / "models/golden" / name
    return models.from_pretrained(folder, implementation=implementation, max_context=CAPACITY)


def random_text(seed, length):
    return np.random.default_rng(seed).integers(3, 40, length).tolist()


def own_draws(model, prompt, key, count):
    """The tokens and logprobs of plain sampling. `key` is one key, or an array of one."""
    result = specjax.generate(
        model,
        None,
        [prompt],
        max_new_tokens=count,
        capacity=CAPACITY,
        eos_token_ids=(),
        sampling=Sampling(1.0),
        key=key,
        logprobs=0,
    )
    return np.array(result.tokens)[0].tolist(), np.array(result.logprobs)[0].tolist()


@contextlib.contextmanager
def computed_tokens():
    """A list of the rows and the valid nodes of each pass of a target."""
    passes, forward = [], _targets.forward

    def spy(target, cache, block):
        rows = len(block.valid)
        jax.debug.callback(lambda valid: passes.append((rows, int(valid))), block.valid.sum())
        return forward(target, cache, block)

    with _spying(True), mock.patch.object(_targets, "forward", spy):
        yield passes
        jax.effects_barrier()
