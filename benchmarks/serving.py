"""Continuous batching: endurance on a toy, and throughput on SmolLM2.

    python benchmarks/serving.py endurance     # 10,000 requests: memory and compilations
    python benchmarks/serving.py continuous    # against fixed batches of the same width
    python benchmarks/serving.py speculation   # against plain decoding, at batch 16

The first needs Linux. Times include the prompts and leave out compilation. The two sides of a ratio
take turns, and must give the same tokens.
"""

import argparse
import itertools
import mmap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from specjax import Request, drafters, models, text
from specjax._cli._arguments import DEFAULT_MODEL
from specjax._cli._decoder import compilations

TOY = Path(__file__).parents[1] / "tests/models/golden/llama"
WARM_UP = 1000
MOST_GROWTH = 5  # MB

Outputs = list[list[int]]

# For so many requests. `compare` shuffles them.
BUDGETS = {
    "tenfold": lambda count: np.geomspace(16, 160, count).round().astype(int),
    "long-tail": lambda count: np.where(np.arange(count) < count // 4, 160, 16),
    "equal": lambda count: np.full(count, 64),
}


def endurance(arguments: argparse.Namespace) -> None:
    """A tiny random Llama, with a pool that is often short, and requests with mixed options."""
    target, random = (
        models.from_pretrained(TOY).paged(pages=48, page_size=4),
        np.random.default_rng(0),
    )

    def requests() -> Iterator[Request]:
        for i in range(arguments.requests or 10_000):
            prompt = random.integers(0, target.vocab_size, random.integers(1, 24))
            yield Request(
                prompt,
                int(random.integers(3, 31)),
                sampling=specjax.Sampling(temperature=i % 2, top_k=i % 7),
                key=jax.random.key(i),
                eos_token_ids=prompt[:1],
                stop_sequences=[prompt[-2:]] * (i % 3),
            )

    completions = specjax.generate_many(
        target, drafters.Lookup(4), requests(), rows=arguments.rows or 8, capacity=64
    )
    done = sum(1 for _ in itertools.islice(completions, WARM_UP))
    print(f"after {done:,} requests: {(warm := megabytes()):.1f} MB in memory")
    began = time.perf_counter()
    with compilations() as compiled:
        for completion in completions:
            assert completion.error is None, completion.error
            if (done := done + 1) % 3000 == WARM_UP:
                print(f"after {done:,} requests: {megabytes():.1f} MB in memory")
    rate = (done - WARM_UP) / (time.perf_counter() - began)
    print(f"{rate:.0f} requests/s; traces and compilations after the warm-up: {len(compiled)}")
    assert not compiled, "something was compiled after the warm-up"
    assert megabytes() < warm + MOST_GROWTH, "memory grew"


def continuous(arguments: argparse.Namespace) -> None:
    rows = arguments.rows or 4
    count, target = arguments.requests or 8 * rows, models.from_pretrained(arguments.model)
    drafter = drafters.Recycle() if arguments.speculate else None
    prompts = read_prompts(arguments.model, count)

    def fixed(budgets: np.ndarray) -> Outputs:
        outputs, memory = [], None
        for first in range(0, len(budgets), rows):
            batch = slice(first, first + rows)
            options = {"max_new_tokens": budgets[batch], "eos_token_ids": (), "memory": memory}
            result = specjax.generate(target, drafter, prompts[batch], capacity=256, **options)
            outputs, memory = outputs + tokens_of(result), result.memory
        return outputs

    def refilled(budgets: np.ndarray) -> Outputs:
        requests = (Request(p, n, eos_token_ids=()) for p, n in zip(prompts, budgets, strict=False))
        completions = specjax.generate_many(target, drafter, requests, rows=rows, capacity=256)
        return [completion.tokens for completion in sorted(completions, key=lambda c: c.id)]

    print(f"{count} requests in {rows} rows, {'Recycle' if drafter else 'no drafter'}")
    ways = {"fixed": fixed, "continuous": refilled}
    compare(ways, BUDGETS[arguments.budgets](count), arguments.turns)


def speculation(arguments: argparse.Namespace) -> None:
    rows, target = arguments.rows or 16, models.from_pretrained(arguments.model)
    count = arguments.requests or rows
    prompts = read_prompts(arguments.model, count)

    def with_drafter(drafter: Any) -> Callable[[np.ndarray], Outputs]:
        def run(budgets: np.ndarray) -> Outputs:
            pairs = zip(prompts, budgets, strict=False)
            requests = (Request(prompt, budget, eos_token_ids=()) for prompt, budget in pairs)
            completions = specjax.generate_many(target, drafter, requests, rows=rows, capacity=256)
            return [completion.tokens for completion in sorted(completions, key=lambda c: c.id)]

        return run

    print(f"{count} requests in {rows} rows")
    ways = {"plain": with_drafter(None), "Recycle": with_drafter(drafters.Recycle())}
    compare(ways, BUDGETS[arguments.budgets](count), arguments.turns)


def compare(
    ways: dict[str, Callable[[np.ndarray], Outputs]], budgets: np.ndarray, turns: int
) -> None:
    budgets = np.random.default_rng(0).permutation(budgets)
    for way in ways.values():
        way(np.full_like(budgets, 2))  # Every prompt, since only some share a prefix.
    seconds, outputs = dict.fromkeys(ways, 0.0), []
    with compilations() as compiled:
        for turn in range(turns):
            for name in list(ways)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                outputs.append(ways[name](budgets))
                seconds[name] += (elapsed := time.perf_counter() - began)
                print(f"{name}: {budgets.sum() / elapsed:.1f} tokens/s", flush=True)
    assert not compiled, "something was compiled while the clock ran"
    assert all(output == outputs[0] for output in outputs), "the outputs differ"
    (old, before), (new, after) = seconds.items()
    if turns:
        print(f"{new} over {old}: {before / after:.2f}x")


def read_prompts(model: str, count: int) -> Outputs:
    tokenizer = text.Tokenizer(model)
    lines = Path(__file__).with_name("recycle_prompts.txt").read_text().splitlines()
    system = {"role": "system", "content": "Answer in full."}
    return [
        tokenizer.encode_chat([system, {"role": "user", "content": line}])
        for line in itertools.islice(itertools.cycle(lines), count)
    ]


def tokens_of(result: specjax.Result) -> Outputs:
    return [row[row >= 0].tolist() for row in np.asarray(result.tokens)]


def megabytes() -> float:
    """What is resident now. The peak is the compiler's, and would hide a leak."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def main() -> None:
    benchmarks = {run.__name__: run for run in (endurance, continuous, speculation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--requests", type=int)
    parser.add_argument("--turns", type=int, default=2, help="0 only compiles")
    parser.add_argument("--speculate", action="store_true", help="continuous: with Recycle")
    parser.add_argument("--budgets", choices=BUDGETS, default="tenfold")
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
