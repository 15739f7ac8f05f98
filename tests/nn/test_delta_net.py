"""The C++ for Gated DeltaNet against its definition, with every set of CPU kernels."""

import functools

import chex
import jax
import numpy as np
import pytest
from support.recurrent_cases import random_paths, random_trees

from specjax._backends import cpu
from specjax._nn.delta_net import DeltaNet, DeltaState

BATCH, NODES = 6, 24
KERNELS = "amx", "avx512", "avx2", "portable"  # a CPU that runs one runs those after it


@functools.partial(jax.jit, static_argnames="implementation")
def one_round(net, state, x, block, path, count, implementation):
    state, y = net.forward(state, x, block, implementation)
    y = jax.numpy.where(block.valid[..., None], y, 0)
    return y, net.commit(state, x, block, path, count, implementation)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "width"), [(2, 6, 19, 83, 4), (1, 1, 1, 3, 1)]
)
def test_the_kernel_agrees_on_sound_and_wild_paths(
    kernels, key_heads, heads, key_dim, value_dim, width
):
    if KERNELS.index(kernels) < KERNELS.index(cpu.instruction_set()):
        pytest.skip(f"this CPU lacks {kernels}")
    rng, channels = np.random.default_rng(0), 2 * key_heads * key_dim + heads * value_dim

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    weights = normal(channels, 1, width), normal(heads) - 2, normal(heads), normal(value_dim)
    net = DeltaNet(*weights, key_dim, 1e-2)
    for turn in range(10):
        state = DeltaState(
            normal(BATCH, width - 1, channels), normal(BATCH, heads, key_dim, value_dim)
        )
        x = normal(BATCH, NODES, channels + heads * (value_dim + 2))
        x[..., -2 * heads :] *= 1 if turn % 3 else 100  # where an exponential overflows
        x[rng.random((BATCH, NODES)) < 0.02] = np.nan
        block = random_trees(rng, np.zeros((BATCH, NODES), np.int32), rng.integers(0, 3, BATCH))
        path, count = random_paths(rng, block)
        if turn % 2:
            path = rng.choice(np.int32([-(2**31), -1, 0, 5, NODES - 1, NODES]), path.shape)
            path[0], count = -1, rng.choice(np.int32([-1, 0, 2, NODES + 1, 2**31 - 1]), BATCH)
        arguments = net, state, x, block, path, count
        with cpu.forced(kernels):
            actual = jax.block_until_ready(one_round(*arguments, "ffi"))
        chex.assert_trees_all_close(actual, one_round(*arguments, "xla"), atol=1e-4, rtol=1e-4)
