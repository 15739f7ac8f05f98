import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.recurrent_cases import random_paths, random_trees

from specjax import Block, scan_path, scan_tree
from specjax._nn.recurrent import Walk, states_held
from specjax._targets import chain

BATCH, NODES = 6, 24
INITIAL = {"hash": 7, "sum": np.array([1.0, 2.0], np.float32)}


def step(state, x):
    """Exact, and sensitive to order, in NumPy as in JAX."""
    token, value = x
    state = {"hash": (state["hash"] * 31 + token) % 8191, "sum": state["sum"][::-1] + value}
    return state, {"hash": state["hash"], "first": state["sum"][0]}


@jax.jit
def one_round(state, inputs, block, path, count):
    outputs = scan_tree(step, state, inputs, block, initial=INITIAL)
    return outputs, scan_path(step, state, inputs, block, path, count, initial=INITIAL)


def naive_round(state, inputs, block, path, count):
    """Keeps a state for every node."""
    state = jax.tree.map(np.array, state)
    outputs = {"hash": np.zeros((BATCH, NODES), np.int32), "first": np.zeros((BATCH, NODES))}
    for b in range(BATCH):
        after = {-1: INITIAL if block.start[b] == 0 else {k: v[b] for k, v in state.items()}}
        for t in np.flatnonzero(block.valid[b]):
            after[t], output = step(after[block.parents[b, t]], [x[b, t] for x in inputs])
            for key in outputs:
                outputs[key][b, t] = output[key]
        for key in state if count[b] else ():
            state[key][b] = after[path[b, count[b] - 1]][key]
    return outputs, state


def test_rounds_match_a_naive_oracle_and_keep_nan_out():
    rng = np.random.default_rng(0)
    state = {"hash": np.zeros(BATCH, np.int32), "sum": np.zeros((BATCH, 2), np.float32)}
    for _ in range(200):
        start = rng.integers(0, 8, BATCH)
        block = random_trees(rng, np.zeros((BATCH, NODES), np.int32), start)
        path, count = random_paths(rng, block)
        tokens, values = rng.integers(0, 99, (2, BATCH, NODES), np.int32)
        accepted = (path[..., None] == np.arange(NODES)).any(1)
        values = np.where(~accepted & (values < 10), np.nan, values).astype(np.float32)
        state["sum"][(start == 0) & (count > 0)] = np.nan

        arguments = state, (tokens, values), block, path, count
        expected = naive_round(*arguments)
        with jax.enable_x64(True):
            chex.assert_trees_all_equal(jax.device_get(one_round(*arguments)), expected)
        state = expected[1]
        assert np.isfinite(state["sum"]).all()


def doubling(state, token):
    return 2 * state + token, 2 * state + token


def test_rejected_inputs_leave_no_trace():
    @jax.jit
    def run(state, tokens, start, count):
        block = chain(tokens, start, jnp.array([tokens.size]))
        outputs = scan_tree(doubling, state, tokens, block)
        return outputs, scan_path(doubling, state, tokens, block, block.depths, count)

    outputs, state = run(*map(np.int32, ([99], [[1, 2, 3, 4]], [0], [2])))
    assert (outputs.tolist(), state.tolist()) == ([[1, 4, 11, 26]], [4])
    outputs, state = run(state, *map(np.int32, ([[5]], [2], [1])))
    assert (outputs.tolist(), state.tolist()) == ([[13]], [13])


def test_wild_paths_and_counts_run_only_nodes_that_exist():
    tokens = jnp.array([[1, 2, 3]] * 3)
    block = jax.jit(chain)(tokens, np.ones(3, np.int32), np.full(3, 3))
    path, count = [[0, -1, 3], [0, 1, 2], [0, 1, 2]], [3, 2**40, -5]
    state = scan_path(doubling, jnp.ones(3, jnp.int32), tokens, block, path, count)
    assert state.tolist() == [3, 19, 1]


def test_a_pass_takes_one_step_for_each_valid_node():
    steps = []

    def counted(state, x):
        jax.debug.callback(steps.append, x)
        return state, x

    nodes = np.arange(NODES)[None]
    run = jax.jit(lambda block: scan_tree(counted, jnp.zeros(1), nodes, block))
    for parents, size in ((nodes - 1, NODES), ((nodes - 1) // 2, NODES), (nodes // 3 - 1, 2)):
        steps.clear()
        run(Block.from_tree(nodes, parents.clip(0), [1], nodes < size))
        jax.effects_barrier()
        assert sorted(map(int, steps)) == list(range(size))


def test_the_worst_tree_needs_exactly_the_states_that_are_held():
    # Two copies of the worst tree under a new root need one place more.
    parents, worst = [-1, 0], []
    while len(parents) < 1024:
        worst.append(parents)
        size = len(parents)
        parents = [-1, *(0 if p < 0 else p + first for first in (1, size + 1) for p in parents)]
    width = len(worst[-1])
    padded = np.array([tree + [-1] * (width - len(tree)) for tree in worst])
    walk = jax.jit(lambda p: Walk.of(Block.from_tree(p, p, p[:, 0])))(padded)
    places = (np.asarray(walk.targets).max(1) + 1).tolist()
    assert places == [states_held(len(tree)) for tree in worst] == list(range(1, 10))
    assert [states_held(len(tree) - 1) for tree in worst[1:]] == places[:-1]


@pytest.mark.parametrize("nodes", [8, 256])
def test_memory_does_not_grow_with_nodes_times_the_state(nodes):
    def outer(state, x):
        state = 0.5 * state + jnp.outer(x, x)
        return state, state[0, 0]

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, x, block, count):
        outputs = scan_tree(outer, state, x, block)
        return outputs, scan_path(outer, state, x, block, block.depths, count)

    state, zeros = jax.ShapeDtypeStruct((2, 1024, 1024), jnp.float32), np.zeros(2, np.int32)
    block = jax.eval_shape(chain, np.zeros((2, nodes), np.int32), zeros, zeros)
    x = jax.ShapeDtypeStruct((2, nodes, 1024), jnp.float32)
    memory = run.lower(state, x, block, zeros).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * state.size
    assert memory.temp_size_in_bytes < (math.log2(nodes) + 2) * 4 * state.size


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"state": {"s": np.zeros(3)}}, ValueError, r"state\['s'\] must have shape \[B=2, "),
        ({"inputs": np.zeros((2, 5))}, ValueError, r"inputs must .*T=4, \.\.\.\], got \[2, 5\]"),
        ({"step": lambda s, x: s}, TypeError, r"step must return \(state, output\)"),
        ({"step": lambda s, x: (s[None], x)}, ValueError, r"float32\[\], got float32\[1\]"),
        ({"step": lambda s, x: (s > 0, x)}, ValueError, r"float32\[\], got bool\[\]"),
        ({"initial": np.zeros(2)}, ValueError, r"initial must be like one request's state"),
    ],
)
def test_mistakes_are_named(change, error, message):
    zeros = np.zeros(2, np.int32)
    block = jax.eval_shape(chain, np.zeros((2, 4), np.int32), zeros, zeros)
    arguments = {"step": doubling, "state": np.zeros(2), "inputs": np.zeros((2, 4))} | change
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda block: scan_tree(block=block, **arguments), block)
