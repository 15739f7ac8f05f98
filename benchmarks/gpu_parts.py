"""The small parts of `gpu_check.py`: the card's bandwidth, and `pallas` against `xla`."""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpu_jobs
import jax
import numpy as np
from support.kernel_cases import SIZES, Case, kernel_cases
from support.random_model import write_random_model

import specjax
from specjax import drafters, models, testing
from specjax._backends.gpu import support


def median_seconds(run: Callable[[], Any], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    with gpu_jobs.alone():
        return statistics.median(once() for _ in range(repeats))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def header(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def card(names: list[str], model: str | None, tiny: bool) -> bool:
    """The faster of a copy and a sum, over far more bytes than any cache holds."""
    device, calls = jax.devices()[0], 10
    if device.platform != "gpu" and not tiny:
        sys.exit(
            "JAX finds no GPU. It needs an NVIDIA driver and jax[cuda13] or jax[cuda12]; "
            "to try this script on a CPU, use --rehearse."
        )
    x, rates = jax.random.uniform(jax.random.key(0), (2**10 if tiny else 2**19, 2**10)), []
    for function, passes in (jax.jit(lambda x: x + 1), 2), (jax.jit(lambda x: x.sum(1)), 1):

        def run(function: Any = function) -> jax.Array:
            for _ in range(calls - 1):
                function(x)
            return function(x)

        run().block_until_ready()
        rates.append(calls * passes * x.nbytes / median_seconds(run, 5))
    gpu_jobs.save(
        name=device.device_kind,
        bandwidth=max(rates),
        memory=(device.memory_stats() or {}).get("bytes_limit"),
        without_pallas=support.why_unavailable(),
    )
    return True


def rounds(names: list[str], model: str | None, tiny: bool) -> bool:
    """Whole generations, in float32 so that rounding is unlikely to break a tie either way."""
    batch, budget, nodes, repeats = (2, 6, 4, 1) if tiny else (8, 128, 16, 3)
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            write_random_model(Path(folder), *((1, 1, 256) if tiny else (4, 8, 49_152)))
        load = functools.partial(models.from_pretrained, model or folder, dtype="float32")
        targets = {name: load(implementation=name) for name in names}
    rng = np.random.default_rng(1)
    prompts = [rng.integers(targets["xla"].vocab_size, size=4 + b).tolist() for b in range(batch)]
    sampled = {"sampling": specjax.Sampling(temperature=0.7), "key": jax.random.key(0)}
    # A model that drafts for itself is accepted deep into a tree, whatever its weights.
    itself = drafters.DraftModel(targets["xla"], width=2, depth=2 if tiny else 4, nodes=nodes)
    setups = {
        "the model itself, greedy": (itself, {}),
        "Recycle, sampled": (drafters.Recycle(nodes=nodes), sampled),
    }
    print(f"{model or 'A seeded random Llama'} in float32: {batch} requests, {budget} new tokens.")
    print("A round's time is the generation's, prompt included, over its rounds.\n")
    header("Drafter", "Implementation", "Same as plain decoding", "Tokens a round", "ms a round")
    all_same = True
    for title, (drafter, options) in setups.items():
        generate = functools.partial(
            specjax.generate, prompts=prompts, max_new_tokens=budget, eos_token_ids=(), **options
        )
        plain = generate(targets["xla"], None, implementation="xla")
        for name in names:
            run = functools.partial(generate, targets[name], drafter, implementation=name)
            result, outcome = run(), "yes"
            try:
                result.raise_for_status()
                testing.assert_same_output(result, plain)
            except (AssertionError, RuntimeError) as error:
                all_same, outcome = False, f"NO: {error}"
            passes = np.asarray(result.rounds).clip(1)
            milliseconds = 1e3 * median_seconds(run, repeats) / passes.max()
            row(
                title, name, outcome, f"{np.mean((budget - 1) / passes):.2f}", f"{milliseconds:.3f}"
            )
    return all_same


def repeated(case: Case, implementation: str) -> Callable[[Any, int], Any]:
    """The call in a compiled loop, which leaves Python's overhead out of its time."""
    call = functools.partial(case.function, implementation=implementation)

    def body(_: jax.Array, carry: Any) -> Any:
        # Behind the barrier the arrays are new to XLA each turn, so it can hoist nothing.
        arrays = list(jax.lax.optimization_barrier(carry)[0])
        if case.updates is None:
            return arrays, call(*arrays)
        arrays[case.updates] = call(*arrays)
        return arrays, None

    @jax.jit
    def loop(arrays: Any, iterations: int) -> Any:
        shapes = jax.eval_shape(body, 0, (arrays, None))[1]
        start = list(arrays), jax.tree.map(jax.numpy.zeros_like, shapes)
        arrays, result = jax.lax.fori_loop(0, iterations, body, start)
        return result if case.updates is None else arrays[case.updates]

    return loop


def kernels(names: list[str], model: str | None, tiny: bool) -> bool:
    size, iterations, repeats = ("small", 1, 1) if tiny else ("usual", 200, 5)
    print(f"Microseconds a turn of a compiled loop, at {SIZES[size]}.")
    print("The first row is about what the loop itself costs, which every row includes.\n")
    header("Operation", *names, "Same result")
    rng, all_same = np.random.default_rng(0), True

    def filled(array: np.ndarray) -> jax.Array:
        if not jax.numpy.issubdtype(array.dtype, jax.numpy.floating):
            return jax.device_put(array)
        return jax.random.normal(jax.random.key(rng.integers(1000)), array.shape, array.dtype)

    # A GPU reads the loop's test back to the host each turn, which can take longer than a kernel.
    nothing = Case(lambda x, implementation: x + 1, (np.zeros(1, np.int32),), updates=0)
    for title, case in ({"(one addition)": nothing} | kernel_cases(size)).items():
        arrays, results, times = [*map(filled, case.arrays)], [], []
        for name in names:
            loop = repeated(case, name)
            results.append(jax.device_get(loop(arrays, 1)))
            times.append(
                median_seconds(functools.partial(loop, arrays, iterations), repeats) / iterations
            )
        same = all(jax.tree.leaves(jax.tree.map(np.array_equal, results[0], results[-1])))
        all_same &= same
        outcome = "not compared" if len(names) == 1 else "yes" if same else "NO"
        row(title, *(f"{1e6 * seconds:.1f}" for seconds in times), outcome)
    return all_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["card", "rounds", "kernels"])
    parser.add_argument("--model")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest"))  # else a GPU uses 10 bits
        if arguments.rehearse and support.why_jax_is_unfit() is None:
            stack.enter_context(testing.interpret_pallas())
        if reason := support.why_unavailable():
            print(f"`pallas` is skipped: {reason}.\n")
        names = ["xla"] if reason else ["xla", "pallas"]
        part = {"card": card, "rounds": rounds, "kernels": kernels}[arguments.part]
        return int(not part(names, arguments.model, arguments.rehearse))


if __name__ == "__main__":
    sys.exit(main())
