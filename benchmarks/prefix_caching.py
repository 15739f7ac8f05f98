"""What shared prefixes save: the time to the first tokens, and a whole rollout.

    python benchmarks/prefix_caching.py first-tokens chat
    python benchmarks/prefix_caching.py rollout --baseline OTHER_CHECKOUT

The cases of a part take turns, and compilation is left out. Every repeat has prompts of its own.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from specjax import Request, Sampling, drafters, models, text

DRAFTER, SAMPLES = drafters.Recycle(), 8
SYSTEM = (
    "You are a careful tutor who helps students with short problems in mathematics and science."
    " Read the question twice before you answer. Work step by step, and write each step on a line"
    " of its own. Name the rule or the formula that you use, and say why it applies. Keep the units"
    " with every number, and round only at the very end. If the question leaves something open,"
    " state what you assume. Check your result by estimating it in another way, and say whether the"
    " two agree. Use plain words, and do not repeat the question. End with one line that begins"
    " with the word Answer, followed by a colon and the result alone, with nothing after it."
)
QUESTIONS = (
    "A train covers 180 km in 2.5 hours. What is its mean speed?",
    "What is the area of a circle whose diameter is 14 cm?",
    "How much heat warms 2 kg of water by 15 degrees Celsius?",
    "If 3x + 7 = 31, what is the value of x squared?",
)
_seeds = itertools.count()


def fresh_text(length: int) -> list[int]:
    return np.random.default_rng(next(_seeds)).integers(100, 20_000, length).tolist()


def seconds_of(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - began


def report(seconds: dict[str, list[float]]) -> None:
    first = next(iter(seconds.values()))
    for name, own in seconds.items():
        ratios = np.divide(own, first)
        spread = f"({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"  {name:44}{np.median(own):7.2f} s {np.median(ratios):6.2f}x {spread}", flush=True)


def first_tokens(target: Any, length: int, repeats: int) -> None:
    paged, key = target.paged(pages=512), jax.random.key(0)
    options = {"sampling": Sampling(0.7), "key": key, "max_new_tokens": 1}

    def samples(count: int) -> Any:
        prompts = [fresh_text(length)] * count
        return specjax.generate(target, DRAFTER, prompts, **options).tokens

    def alike(count: int) -> Any:
        common = fresh_text(length - 4)
        prompts = [common + fresh_text(4) for _ in range(count)]
        requests = [Request(prompt, 1, sampling=Sampling(0.7), key=key) for prompt in prompts]
        return list(specjax.generate_many(paged, DRAFTER, requests, capacity=length + 32))

    for title, case in ("samples", samples), ("requests that differ in 4 tokens", alike):
        seconds: dict[str, list[float]] = {}
        for _, count in itertools.product(range(1 + repeats), (1, SAMPLES)):
            took = seconds_of(lambda: case(count))  # noqa: B023
            seconds.setdefault(f"{title}: {count}", []).append(took)
        report({name: own[1:] for name, own in seconds.items()})


def chat(target: Any, length: int, repeats: int) -> None:
    """The time to the first token of each turn. An answer has 16 tokens."""
    turns = 5
    options = {"rows": 1, "capacity": turns * (length + 16), "poll_every": 1}

    def answer(model: Any, history: list[int], cache: Any) -> tuple[list[int], float]:
        times = [time.perf_counter()]
        request = Request(
            history, 16, eos_token_ids=(), until=lambda _: times.append(time.perf_counter())
        )
        [done] = specjax.generate_many(model, DRAFTER, [request], prefix_cache=cache, **options)
        return history + done.tokens, times[1] - times[0]

    def conversation(model: Any, length: int) -> list[float]:
        cache, history, seconds = specjax.PrefixCache(), [], []
        for _ in range(turns):
            history, took = answer(model, history + fresh_text(length), cache)
            seconds.append(took)
        return seconds

    for kind, model in ("dense", target), ("paged", target.paged(pages=turns * length // 8)):
        conversation(model, 8)
        runs = np.array([conversation(model, length) for _ in range(repeats)])
        report(
            {f"{kind}, {length} tokens a message: turn {i + 1}": runs[:, i] for i in range(turns)}
        )


def rollout_worker(target: Any, name: str) -> None:
    """Prints a rollout's seconds for each line that it reads. It uses only the first release."""
    tokenizer = text.Tokenizer(name)
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    prompts = [tokenizer.encode_chat(chat) for chat in chats for _ in range(SAMPLES)]
    options = {"sampling": Sampling(0.7), "eos_token_ids": (), "capacity": 256, "logprobs": 0}

    def run(prompts: Any, count: int, seed: int) -> Any:
        key = jax.random.key(seed)
        return specjax.generate(target, DRAFTER, prompts, max_new_tokens=count, key=key, **options)

    run([prompt[:3] for prompt in prompts], 2, 0)
    distinct = {tuple(prompt[: i + 1]) for prompt in prompts for i in range(len(prompt))}
    print(
        f"{sum(map(len, prompts))} prompt tokens, of which {len(distinct)} are distinct", flush=True
    )
    for seed in sys.stdin:
        print(seconds_of(lambda: run(prompts, 64, int(seed)).tokens), flush=True)  # noqa: B023


def rollout(name: str, baseline: Path | None, repeats: int) -> None:
    workers = {}
    for checkout in filter(None, (baseline, Path(__file__).parents[1])):
        worker: Any = subprocess.Popen(
            [sys.executable, __file__, "rollout-worker", "--model", name],
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(f"{checkout}: {worker.stdout.readline()}", end="")
        workers[str(checkout)] = worker
    seconds: dict[str, list[float]] = {checkout: [] for checkout in workers}
    for seed, (checkout, worker) in itertools.product(range(repeats), workers.items()):
        print(seed, file=worker.stdin, flush=True)
        seconds[checkout].append(float(worker.stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    report(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = "first-tokens", "chat", "rollout", "rollout-worker"
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--length", type=int, default=480, help="of a prompt, or of a message")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline", type=Path, help="another checkout, with its library built")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part == "rollout":
            rollout(arguments.model, arguments.baseline, arguments.repeats)
        elif part == "rollout-worker":
            rollout_worker(models.from_pretrained(arguments.model), arguments.model)
        else:
            run = first_tokens if part == "first-tokens" else chat
            run(models.from_pretrained(arguments.model), arguments.length, arguments.repeats)


if __name__ == "__main__":
    main()
