"""The parts of `gpu_check.py` that decode with seeded bfloat16 models of real size."""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gpu_jobs
import jax
import jax.numpy as jnp
import numpy as np
from gpu_shapes import REAL, REHEARSAL, SHAPES, Shape, Sizes

import specjax
from specjax import drafters, rules, testing
from specjax._checkpoint.families import parse
from specjax._nn.layer import Attention, Layer, Mlp
from specjax._nn.linear import Linear
from specjax._util.records import record, static
from specjax.models._decoder import Decoder

PAGE_SIZE = 16
ALTERNATIVES = 5  # of plain decoding's, among which a tree's other token is looked for
# The logits have a standard deviation of 1. Rounding moves one by a few hundredths.
LARGEST_GAP = 0.5


def unfilled_model(shape: Shape, implementation: Any, pool: int | None) -> Decoder:
    """Its arrays are only shapes, which is enough to compile. `pool` is in slots; None is dense."""
    config = parse(shape.config, {})
    hidden, wide, dim = config.hidden_size, config.intermediate_size, config.head_dim

    def linear(inputs: int, outputs: int, gated: bool = False) -> Linear:
        matrix: Any = jax.ShapeDtypeStruct((outputs * (1 + gated), inputs), jnp.bfloat16)
        return Linear(matrix, None, inputs, outputs, gated)

    norm, head_norm = (jax.ShapeDtypeStruct((size,), jnp.float32) for size in (hidden, dim))
    head_norms = [head_norm if config.qk_norm else None] * 2
    qkv = linear(hidden, (config.heads + 2 * config.kv_heads) * dim)
    attention = Attention(norm, qkv, *head_norms, linear(config.heads * dim, hidden))
    layer = Layer(attention, Mlp(norm, linear(hidden, wide, True), linear(wide, hidden), None))
    table, layers = linear(hidden, config.vocab_size), [layer] * config.layers
    head = None if config.tied else table
    model = Decoder(config, table, layers, norm, head, implementation, jnp.dtype(jnp.bfloat16))
    return model if pool is None else model.paged(pages=pool // PAGE_SIZE, page_size=PAGE_SIZE)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _seeded(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    return (jax.random.normal(jax.random.key(seed), shape) * shape[1] ** -0.5).astype(dtype)


def seeded_weights(model: Decoder) -> list[jax.Array]:
    """The model's leaves, made on the device."""
    return [_seeded(i, leaf.shape, leaf.dtype) for i, leaf in enumerate(jax.tree.leaves(model))]


def random_prompts(shape: Shape, batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(shape.vocab_size, size=(batch, length), dtype=np.int32)


@record
class SkipsPrompts:
    """Stands in for a model during `init`, and leaves random keys and values in its cache.

    A step's time does not depend on them, and compiling every prefill would double the run.
    """

    model: Decoder = static()

    vocab_size = property(lambda self: self.model.vocab_size)
    reserve = property(lambda self: self.model.reserve)

    def init_cache(self, batch: int, slots: int) -> Any:
        def fill(leaf: jax.Array) -> jax.Array:
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                return leaf
            head = jax.random.normal(jax.random.key(0), leaf.shape[-2:], leaf.dtype)
            return jnp.broadcast_to(head, leaf.shape)

        return jax.tree.map(fill, self.model.init_cache(batch, slots))

    def forward(self, cache: Any, block: specjax.Block) -> tuple[specjax.Output, Any]:
        scored = block.tokens if block.scored is None else block.scored
        return specjax.Output(jnp.zeros((*scored.shape, self.vocab_size))), cache

    def commit(self, cache: Any, *_: Any) -> Any:
        return cache


@record
class FullTrees(drafters.Recycle):
    """Costs what `Recycle` does, but every node is run and hardly any is accepted.

    So the context stays as long as plain decoding's, although random weights repeat themselves.
    """

    reads_prompt_logits = False

    def observe(self, state: Any, seen: specjax.Pass) -> Any:
        return state if seen.prompt else super().observe(state, seen)

    def propose(self, state: Any, context: specjax.Context) -> tuple[Any, specjax.Proposal]:
        state, tree = super().propose(state, context)
        tokens, parents = tree.tokens.clip(0) ^ 1, jnp.where(tree.valid, tree.parents, 0)
        valid = jnp.ones_like(tree.valid)
        return state, dataclasses.replace(tree, tokens=tokens, parents=parents, valid=valid)


def time_steps(model: Decoder, shape: Shape, sizes: Sizes, batch: int) -> bool:
    """Saves the time of a greedy step for each number of nodes. One's failure spares the rest."""
    shapes, structure = jax.tree.flatten(model)
    prompts = random_prompts(shape, batch, sizes.live)
    options = {"capacity": sizes.capacity, "implementation": model.implementation}
    options |= {"max_new_tokens": sizes.pool - sizes.live, "adaptive": False}

    def start_compiling(nodes: int) -> Any:
        drafter = FullTrees(nodes) if nodes > 1 else None

        @jax.jit
        def init(prompts: jax.Array) -> specjax.State:
            return specjax.init(SkipsPrompts(model), drafter, prompts, **options)

        # It takes a list, because flattening a module at each call would add to a step's time.
        @functools.partial(jax.jit, donate_argnums=1)
        def step(weights: list[jax.Array], state: specjax.State) -> specjax.State:
            return specjax.step(jax.tree.unflatten(structure, weights), drafter, state)[0]

        def compile_both() -> tuple[Any, Any, float]:
            program, seconds = lowered.compile(), time.perf_counter() - began
            return lowered_init.compile(), program, seconds

        lowered_init, state = init.lower(prompts), jax.eval_shape(init, prompts)
        began = time.perf_counter()
        lowered = step.lower(shapes, state)
        return threads.submit(compile_both)

    weights = functools.cache(lambda: seeded_weights(model))

    def measure(nodes: int, init: Any, step: Any, compile_seconds: float) -> None:
        # The cache may be the largest array, so it comes before the weights divide the memory.
        state, seconds = init(prompts), []
        state = jax.block_until_ready(step(weights(), state))
        with gpu_jobs.alone():
            for _ in range(sizes.repeats):
                began = time.perf_counter()
                for _ in range(sizes.rounds):
                    state = step(weights(), state)
                state.lengths.block_until_ready()
                seconds.append((time.perf_counter() - began) / sizes.rounds)
        rounds, progress = 1 + sizes.repeats * sizes.rounds, jax.device_get(state.progress)
        np.testing.assert_array_equal(state.status, specjax.Status.RUNNING, "a request ended")
        np.testing.assert_array_equal(progress.proposed, rounds * (nodes - 1), "drafts were cut")
        live = batch * (sizes.live + progress.committed.mean()) / 2
        gpu_jobs.save(
            nodes=nodes,
            seconds=statistics.median(seconds),
            bytes=float(shape.pass_bytes + live * shape.token_bytes),
            compile_seconds=compile_seconds,
        )

    failures, programs = [], {}

    @contextlib.contextmanager
    def going_on(nodes: int) -> Any:
        try:
            yield
        except Exception:
            failures.append(nodes)
            print(f"With {nodes} nodes: {traceback.format_exc()}", file=sys.stderr)

    with ThreadPoolExecutor(len(sizes.nodes)) as threads:
        for nodes in sizes.nodes:
            with going_on(nodes):
                programs[nodes] = start_compiling(nodes)
    gpu_jobs.memory_turn()
    for nodes, compiled in programs.items():
        with going_on(nodes):
            measure(nodes, *compiled.result())
    return not failures


def compare_output(model: Decoder, shape: Shape, sizes: Sizes, batch: int) -> bool:
    """Saves where trees choose another token than plain decoding does on `xla` with a dense cache.

    Teacher forcing keeps the two texts equal, so every position counts, not only the first.
    """
    weights, prompts = seeded_weights(model), random_prompts(shape, batch, sizes.live)
    reference, model = (
        jax.tree.unflatten(jax.tree.structure(unfilled), weights)
        for unfilled in (unfilled_model(shape, "xla", None), model)
    )
    options = {"max_new_tokens": sizes.compared[1], "capacity": 2 * sizes.live, "adaptive": False}
    plain = specjax.generate(
        reference, None, prompts, logprobs=ALTERNATIVES, implementation="xla", **options
    )
    plain.raise_for_status()
    tokens = np.asarray(plain.tokens)
    # A binary tree with the right tokens on its last branch, so that every commit moves entries.
    parents = tuple((node - 1) // 2 for node in range(sizes.nodes[1]))
    texts = np.concatenate([prompts, tokens], 1).tolist()
    drafter = testing.ScriptedDrafter.knowing(texts, parents=parents)
    options |= {"rule": rules.TeacherForcing(tokens), "implementation": model.implementation}
    forced = specjax.generate(model, drafter, prompts, **options)
    forced.raise_for_status()

    own = np.asarray(forced.own_tokens)
    differs, chosen = own != tokens, np.asarray(plain.top_tokens) == own[..., None]
    top = np.asarray(plain.top_logprobs)
    gaps = (top[..., 0] - np.where(chosen, top, -np.inf).max(-1))[differs]
    gpu_jobs.save(
        tokens=tokens.size,
        requests=batch,
        requests_that_differ=int(differs.any(1).sum()),
        gaps=sorted(gaps.tolist()),
        usual_gap=float(np.median(top[..., 0] - top[..., 1])),
        tokens_a_round=float(np.mean((tokens.shape[1] - 1) / np.asarray(forced.rounds))),
    )
    if (gaps > LARGEST_GAP).any():
        print(f"A gap of {gaps.max():.2f} is too large to come from rounding.", file=sys.stderr)
    return not (gaps > LARGEST_GAP).any()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "output"])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("batch", type=int)
    parser.add_argument("cache", choices=["dense", "paged"])
    parser.add_argument("implementation", choices=["xla", "pallas"])
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    shape, sizes = SHAPES[arguments.model], REHEARSAL if arguments.rehearse else REAL
    pool = None
    if arguments.cache == "paged":
        pool = arguments.batch * (sizes.pool + sizes.nodes[-1])
    interprets = arguments.rehearse and arguments.implementation == "pallas"
    with testing.interpret_pallas() if interprets else contextlib.nullcontext():
        part = time_steps if arguments.part == "steps" else compare_output
        model = unfilled_model(shape, arguments.implementation, pool)
        return int(not part(model, shape, sizes, arguments.batch))


if __name__ == "__main__":
    sys.exit(main())
