"""Times five of SGLang's operations together, inside a compiled loop, `xla` beside `ffi`.

They are tree building (mask mode 1), slot assignment, verification, bonus tokens and accepted
slots, with 1,024 tokens of context.

    python benchmarks/sglang_ops.py
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax import sglang

CONTEXT, VOCABULARY = 1024, 32_000
AGREEMENT = 0.8  # how often the target chooses one of a node's children


class Case(NamedTuple):
    batch: int
    topk: int
    depth: int
    nodes: int


CASES = Case(1, 4, 3, 8), Case(8, 4, 4, 16), Case(64, 8, 5, 32), Case(256, 10, 6, 64)


class Inputs(NamedTuple):
    parent_list: jax.Array
    selected_index: jax.Array
    candidates: jax.Array
    target_predict: jax.Array
    rows: jax.Array
    fresh_slots: jax.Array


class State(NamedTuple):
    """Every result is carried out of the loop, so that XLA can drop none."""

    lengths: jax.Array
    table: jax.Array
    results: tuple[jax.Array, ...]


def build(case: Case, inputs: Inputs, lengths: jax.Array, implementation: str) -> tuple:
    return sglang.build_tree_kernel_efficient(
        inputs.parent_list,
        inputs.selected_index,
        lengths,
        topk=case.topk,
        depth=case.depth,
        draft_token_num=case.nodes,
        tree_mask_mode=1,
        implementation=implementation,
    )


def make_inputs(case: Case) -> Inputs:
    """EAGLE-shaped trees, and a target that follows them for some way."""
    batch, topk, depth, nodes = case
    rng = np.random.default_rng(0)

    def draft(*shape: int) -> tuple[np.ndarray, np.ndarray]:
        probs = -np.sort(-rng.dirichlet([0.3] * topk, shape))
        return probs, rng.integers(VOCABULARY, size=probs.shape)

    parent_list, selected, drafts = sglang.eagle_expand(
        *draft(batch), *draft(depth - 1, batch, topk), draft_token_num=nodes
    )
    candidates = jnp.pad(drafts, ((0, 0), (1, 0)))
    slots = jnp.asarray(rng.permutation(batch * nodes))
    inputs = Inputs(parent_list, selected, candidates, candidates, jnp.arange(batch), slots)
    first_child = build(case, inputs, np.full(batch, CONTEXT), "xla").retrive_next_token
    agrees = (first_child >= 0) & (rng.random((batch, nodes)) < AGREEMENT)
    target = jnp.where(agrees, jnp.take_along_axis(candidates, first_child, axis=1), VOCABULARY)
    return inputs._replace(target_predict=target)


def one_round(case: Case, implementation: str, inputs: Inputs, state: State) -> State:
    options = {"implementation": implementation}
    lengths, table, _ = state
    tree = build(case, inputs, lengths, implementation)
    table = sglang.assign_req_to_token_pool(
        inputs.rows, table, lengths, lengths + case.nodes, inputs.fresh_slots, **options
    )
    predicts, path, drafts = sglang.verify_tree_greedy(
        inputs.candidates, *tree[2:], inputs.target_predict, num_spec_step=case.depth + 1, **options
    )
    bonus = sglang.fill_bonus_tokens(predicts[path], drafts + 1, **options)
    kept = sglang.fill_accept_out_cache_loc(path, inputs.fresh_slots, **options)
    # The next lengths depend on this round's result, so that no round can be skipped.
    return State(
        CONTEXT + (lengths + bonus) % 2, table, (*tree, predicts, path, drafts, bonus, kept)
    )


def compile_loop(case: Case, implementation: str, inputs: Inputs) -> Callable[[int], State]:
    step = functools.partial(one_round, case, implementation)

    @jax.jit
    def loop(inputs: Inputs, state: State, rounds: int) -> State:
        def body(_: jax.Array, carry: tuple[Inputs, State]) -> tuple[Inputs, State]:
            # Behind the barrier the trees are new to XLA each round, so it can hoist nothing.
            inputs, state = jax.lax.optimization_barrier(carry)
            return inputs, step(inputs, state)

        return jax.lax.fori_loop(0, rounds, body, (inputs, state))[1]

    lengths = jnp.full(case.batch, CONTEXT, jnp.int32)
    table = jnp.full((case.batch, CONTEXT + case.nodes + 1), -1, jnp.int32)
    state = jax.jit(step)(inputs, State(lengths, table, ()))
    return lambda rounds: jax.block_until_ready(loop(inputs, state, rounds))


def seconds_a_round(run: Callable[[int], State], rounds: int) -> float:
    start = time.perf_counter()
    run(rounds)
    return (time.perf_counter() - start) / rounds


def measure(case: Case, seconds: float, repeats: int) -> dict[str, float]:
    """Median microseconds a round. The implementations take turns, since machines drift."""
    inputs = make_inputs(case)
    runs = {name: compile_loop(case, name, inputs) for name in ("xla", "ffi")}
    jax.tree.map(np.testing.assert_array_equal, runs["xla"](3), runs["ffi"](3))
    rounds = {name: int(seconds / seconds_a_round(run, 20)) + 1 for name, run in runs.items()}
    times = [[seconds_a_round(runs[name], rounds[name]) for name in runs] for _ in range(repeats)]
    columns = zip(runs, zip(*times, strict=True), strict=True)
    return {name: 1e6 * statistics.median(column) for name, column in columns}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.2, help="length of one timing")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"Microseconds a round on jax {jax.__version__}, outputs compared\n")
    print("| batch, topk, depth, nodes | xla | ffi |")
    print("|---|---|---|")
    for case in CASES:
        xla, ffi = measure(case, arguments.seconds, arguments.repeats).values()
        shape = ", ".join(map(str, case))
        print(f"| {shape} | {xla:.1f} | {ffi:.1f} |", flush=True)


if __name__ == "__main__":
    main()
