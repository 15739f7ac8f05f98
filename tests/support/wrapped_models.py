"""Compares an adapter with the model that it wraps, run as its author would run it."""

import jax
import numpy as np

import specjax
from specjax._engine.generate import jitted_step
from specjax._round.prefill import prefill
from specjax._targets import chain

TEXT = np.random.default_rng(0).integers(17, size=(2, 12), dtype=np.int32)  # never 17 or 18
POSITIONS = np.broadcast_to(np.arange(12, dtype=np.int32), TEXT.shape)


@jax.jit
def _run(target, cache, tokens, start):
    block = chain(tokens, start, start * 0 + tokens.shape[1])
    output, cache = target.forward(cache, block)
    return output.logits, target.commit(cache, block, block.depths, block.valid.sum(1))


def read(target, text=TEXT, cache=None):
    """The logits of `text`, read in three passes, and the cache."""
    if cache is None:
        cache = jax.jit(lambda target: target.init_cache(2, 16))(target)
    logits = []
    for start in 0, 4, 8:
        more, cache = _run(target, cache, text[:, start : start + 4], np.full(2, start, np.int32))
        logits.append(more)
    return np.concatenate(logits, 1), cache


def assert_computes(target, expected):
    np.testing.assert_allclose(read(target)[0], expected, atol=1e-4)


def temporaries(target, drafter):
    """Of a round and of reading prompts, the larger, as a share of the target's long cache."""
    options = {"max_new_tokens": 1, "capacity": 4096, "adaptive": False}
    state = jax.eval_shape(lambda: specjax.init(target, drafter, [[1]] * 32, **options))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.cache))
    programs = (
        jitted_step.lower(target, drafter, state),
        prefill.lower(target, drafter, state, None),
    )
    memories = [program.compile().memory_analysis() for program in programs]
    assert all(memory.alias_size_in_bytes >= size for memory in memories)
    return max(memory.temp_size_in_bytes for memory in memories) / size
