"""Measures what a pass costs on this machine."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._capabilities import TargetCapabilities
from specjax._protocols import Target
from specjax._sampling.ranking import argmax
from specjax._state.cost import Cost
from specjax._util.checks import static_int

_NODES = (1, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 48, 64, 128)
_NODES_IF_EACH_COMPILES = (1, 4, 16, 32, 128)
_REPEATS = 7
_TOKEN_STRIDE = 257  # the lowest ids are special tokens or single bytes


def tune(target: Target, *, context: int = 400) -> Cost:
    """Times passes of several sizes over `context` cached tokens, for `generate`'s `cost`.

    For a built-in model on "ffi", leave `context` as it is: the tree budget adds what longer
    contexts cost.
    """
    _targets.require_target("target", target)
    one_shape = TargetCapabilities(target).skips_padding
    positions = _targets.limit(target, "max_context")
    widest = min(_NODES[-1], _targets.limit(target, "max_block"), positions)
    if widest < 2:
        raise ValueError("a target that takes one node at a time leaves nothing to tune")
    sizes = [n for n in (_NODES if one_shape else _NODES_IF_EACH_COMPILES) if n < widest] + [widest]
    start = min(static_int("context", context, 0), positions - widest)
    cache, granted = _allocate(target, start + widest)
    if not granted.all():
        raise ValueError(
            f"the target's pool must hold {start + widest} tokens to tune at context={context}"
        )

    # Sizes take turns, so that a slow spell on the machine falls on all of them alike.
    seconds = np.empty((1 + _REPEATS, len(sizes)))
    for repeat in seconds:
        for i, count in enumerate(sizes):
            began = time.perf_counter()
            cache, best = _one_pass(target, cache, start, count, widest if one_shape else count)
            best.block_until_ready()
            repeat[i] = time.perf_counter() - began
    # The first turn compiled. More nodes never take less time, whatever the noise says.
    typical = np.median(seconds[1:], axis=0)
    return Cost(np.array(sizes), np.minimum.accumulate(typical[::-1])[::-1].copy())


@functools.partial(jax.jit, static_argnums=1)
def _allocate(target: Target, slots: int) -> tuple[Any, jax.Array]:
    return _targets.reserve(target, target.init_cache(1, slots), jnp.full(1, slots, jnp.int32))


@functools.partial(jax.jit, donate_argnums=1, static_argnums=4)
def _one_pass(target: Target, cache: Any, start: int, count: int, width: int) -> Any:
    first, valid = jnp.full(1, start, jnp.int32), jnp.full(1, count, jnp.int32)
    # Equal tokens would choose the same experts, which makes a mixture's pass look cheap.
    tokens = jnp.arange(width, dtype=jnp.int32)[None] * _TOKEN_STRIDE % _targets.vocab_size(target)
    block = _targets.chain(tokens, first, valid)
    output, cache = _targets.forward(target, cache, block)
    cache = target.commit(cache, block, block.depths, jnp.zeros(1, jnp.int32))
    return cache, argmax(output.logits, block.valid)
