"""Gated DeltaNet's C++ and its matrix products against the recurrence, token by token."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.instruction_sets import runnable_sets
from support.recurrent_cases import random_paths, random_trees

from specjax import Block, scan_path, scan_tree
from specjax._backends import cpu
from specjax._nn.delta_net import DeltaNet, DeltaState
from specjax._nn.delta_rule import CHUNK

BATCH, NODES = 6, 24
KERNELS = "amx", "avx512", "vnni", "avx2", "portable"
ODD, LEAST = (2, 6, 19, 83, 4), (1, 1, 1, 3, 1)  # key heads, heads, key_dim, value_dim, width
close = functools.partial(chex.assert_trees_all_close, atol=1e-4, rtol=1e-4)


def one_token(net, state, x):
    (heads, key_dim, value_dim), channels = state.memory.shape, len(net.convolution)
    newest, gate, strength, step = jnp.split(x, np.cumsum([channels, heads * value_dim, heads]))
    window = jnp.concatenate([state.window, newest[None]])
    mixed = jax.nn.silu((window * net.convolution[:, 0].T).sum(0))
    query_key, value = jnp.split(mixed, [channels - heads * value_dim])
    query_key = query_key.reshape(2, -1, key_dim, 1)
    query_key *= jax.lax.rsqrt((query_key**2).sum(2, keepdims=True) + 1e-6)
    query, key = jnp.repeat(query_key, heads // query_key.shape[1], 1)

    decay = jnp.exp(-jnp.exp(net.log_rate) * jax.nn.softplus(step + net.step_bias))
    memory = state.memory * decay[:, None, None]
    error = value.reshape(heads, value_dim) - (memory * key).sum(1)
    memory += key * (error * jax.nn.sigmoid(strength)[:, None])[:, None]
    read = (memory * query).sum(1) * key_dim**-0.5
    read *= jax.lax.rsqrt((read**2).mean(1, keepdims=True) + net.epsilon) * net.norm
    return DeltaState(window[1:], memory), read.ravel() * jax.nn.silu(gate)


@jax.jit
def token_by_token(net, state, x, block, path, count):
    step = functools.partial(one_token, net)
    return scan_tree(step, state, x, block), scan_path(step, state, x, block, path, count)


@functools.partial(jax.jit, static_argnames="implementation")
def one_round(net, state, x, block, path, count, implementation):
    cache, y = net.forward(state, x, block, implementation)
    y = jnp.where(block.valid[..., None], y, 0)
    return y, net.commit(*cache, block, path, count, implementation)


def random_rounds(sizes, nodes=NODES):
    """Ten sets of arguments, in which some nodes are NaN and so are the states of new requests."""
    key_heads, heads, key_dim, value_dim, width = sizes
    rng, channels = np.random.default_rng(0), 2 * key_heads * key_dim + heads * value_dim

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    weights = normal(channels, 1, width), normal(heads) - 2, normal(heads), normal(value_dim)
    for turn in range(10):
        state = DeltaState(
            normal(BATCH, width - 1, channels), normal(BATCH, heads, key_dim, value_dim)
        )
        x = normal(BATCH, nodes, channels + heads * (value_dim + 2))
        x[..., -2 * heads :] *= 1 if turn % 3 else 100  # where an exponential overflows
        x[rng.random((BATCH, nodes)) < 0.5 / nodes] = np.nan
        block = random_trees(rng, np.zeros((BATCH, nodes), np.int32), rng.integers(0, 3, BATCH))
        for leaf in state:
            leaf[block.start == 0] = np.nan
        yield DeltaNet(*weights, key_dim, 1e-2), state, x, block, *random_paths(rng, block)


def wild_paths(rng):
    path = rng.choice(np.int32([-(2**31), -1, 0, 5, NODES - 1, NODES]), (BATCH, NODES))
    path[0] = -1
    return path, rng.choice(np.int32([-1, 0, 2, NODES + 1, 2**31 - 1]), BATCH)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("sizes", [ODD, LEAST], ids=str)
def test_the_kernel_agrees_on_sound_and_wild_paths(kernels, sizes):
    if kernels not in runnable_sets():
        pytest.skip(f"this CPU lacks {kernels}")
    rng = np.random.default_rng(0)
    for turn, arguments in enumerate(random_rounds(sizes)):
        if turn % 2:
            arguments = *arguments[:4], *wild_paths(rng)
        with cpu.forced(kernels):
            actual = jax.block_until_ready(one_round(*arguments, "ffi"))
        close(actual, token_by_token(*arguments))


@pytest.mark.parametrize(
    ("sizes", "nodes"),
    [(ODD, NODES), (LEAST, 1), pytest.param(ODD, 2 * CHUNK + 3, marks=pytest.mark.long)],
    ids=str,
)
def test_on_xla_the_matrix_products_agree(sizes, nodes):
    for arguments in itertools.islice(random_rounds(sizes, nodes), 3 if nodes > CHUNK else None):
        close(one_round(*arguments, "xla"), token_by_token(*arguments))


@pytest.mark.long
def test_on_xla_a_prompt_of_one_repeated_token_loses_no_digits():
    """Equal keys, no decay and full write strength make the triangular system all ones."""
    nodes, heads = 2 * CHUNK + 3, ODD[1]
    net, state, x, *_ = next(random_rounds(ODD, nodes))
    x = np.repeat(np.nan_to_num(x[:, :1]), nodes, 1)
    x[..., -2 * heads : -heads], x[..., -heads:] = 30, -30
    index = np.tile(np.arange(nodes, dtype=np.int32), (BATCH, 1))
    block = jax.jit(Block.from_tree)(0 * index, index - 1, np.zeros(BATCH, np.int32))
    arguments = net, state, x, block, index, np.full(BATCH, nodes, np.int32)
    actual = one_round(*arguments, "xla")
    chex.assert_tree_all_finite(actual)
    close(actual, token_by_token(*arguments))


@pytest.mark.parametrize("fault", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("column", [0, 40, 100, -7, -1], ids=["q", "k", "v", "beta", "dt"])
def test_on_xla_a_fault_in_one_input_stays_in_its_subtree(column, fault):
    for net, state, x, block, path, count in random_rounds(ODD):
        clean = one_round(net, state, x, block, path, count, "xla")
        x[:, 3, column] = fault
        y, after = one_round(net, state, x, block, path, count, "xla")
        apart, rejected = ~block.visible[..., 3], (path != 3).all(1)
        np.testing.assert_array_equal(np.asarray(y)[apart], np.asarray(clean[0])[apart])
        for actual, expected in zip(*jax.device_get((after, clean[1])), strict=True):
            np.testing.assert_array_equal(actual[rejected], expected[rejected])


def test_on_xla_a_path_that_ends_at_no_node_leaves_the_state():
    net, state, x, block, path, _ = next(random_rounds(ODD))
    path[:, 1] = [-(2**31), -1, NODES, 2**31 - 1, 0, 0]
    _, after = one_round(net, state, x, block, path, np.int32([2, 2, 2, 2, 0, -1]), "xla")
    jax.tree.map(np.testing.assert_array_equal, after, state)


@pytest.mark.parametrize("nodes", [NODES, 2 * CHUNK + 3])
def test_on_xla_no_loop_has_a_length_that_is_data(nodes):
    arguments = next(random_rounds(ODD, nodes))
    assert "while[" in str(token_by_token.trace(*arguments).jaxpr)
    assert "while[" not in str(one_round.trace(*arguments, "xla").jaxpr)
