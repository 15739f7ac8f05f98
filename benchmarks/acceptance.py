"""Counts `Recycle`'s rounds. Nothing is timed, so the figures hold on any machine.

    python benchmarks/acceptance.py PROMPTS.jsonl --nodes 4 8 16  # tokens a round, tables carried
    python benchmarks/acceptance.py PROMPTS.jsonl --start ids     # from `warm_up`
    python benchmarks/acceptance.py PROMPTS.jsonl --start FILE    # from a saved memory
    python benchmarks/acceptance.py PROMPTS.jsonl --samples 8     # together, over each alone

Every round runs the whole tree.
"""

import argparse
import collections
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from specjax import drafters, models, text
from specjax._cli import _arguments, _inputs, _prompts

OPTIONS: dict[str, Any] = {"max_new_tokens": 128, "capacity": 2048, "adaptive": False}


def tokens_a_round(
    target: Any, drafter: Any, prompts: list[tuple[str, list[int]]], memory: Any
) -> dict[str, float]:
    counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for category, prompt in prompts:
        result = specjax.generate(target, drafter, [prompt], memory=memory, **OPTIONS)
        memory = result.memory
        for name in ("all", category):
            counts[name] += result.lengths[0] - 1, result.rounds[0]
    return {name: round(float(tokens / rounds), 3) for name, (tokens, rounds) in counts.items()}


def rounds_of_samples(target: Any, drafter: Any, prompt: list[int], keys: Any) -> np.ndarray:
    """In one batch; one after another with the tables carried; and each from empty tables."""

    def run(keys: Any, memory: Any = None) -> specjax.Result:
        options = OPTIONS | {"sampling": specjax.Sampling(0.7), "key": keys, "memory": memory}
        return specjax.generate(target, drafter, [prompt] * len(keys), **options)

    batch, in_turn, apart, memory = run(keys), 0, 0, None
    for i in range(len(keys)):
        carried, alone = run(keys[i : i + 1], memory), run(keys[i : i + 1])
        assert np.array_equal(batch.tokens[i], carried.tokens[0]), "the outputs differ"
        in_turn, apart, memory = (
            in_turn + carried.rounds[0],
            apart + alone.rounds[0],
            carried.memory,
        )
    return np.array([batch.rounds.sum(), in_turn, apart])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=_arguments.DEFAULT_MODEL)
    parser.add_argument("--nodes", type=int, nargs="+", default=[16])
    parser.add_argument("--limit", type=int, help="use this many prompts, evenly spaced")
    parser.add_argument("--start", help="ids, or a file from save_memory")
    parser.add_argument("--samples", type=int)
    arguments = parser.parse_args()
    target, encode = models.from_pretrained(arguments.model), _inputs.PromptEncoder(arguments.model)
    prompts = [(p.category, encode(p.text)) for p in _prompts.read_prompts(arguments.prompts)]
    count = min(arguments.limit or len(prompts), len(prompts))
    prompts = [prompts[(2 * i + 1) * len(prompts) // (2 * count)] for i in range(count)]

    memory = None
    if arguments.start == "ids":
        memory = drafters.Recycle().warm_up(target)
    elif arguments.start:
        memory = drafters.load_memory(arguments.start, text.Tokenizer(arguments.model))
    for nodes in arguments.nodes:
        drafter = drafters.Recycle(nodes)
        if not arguments.samples:
            print(f"{nodes} nodes:", tokens_a_round(target, drafter, prompts, memory), flush=True)
            continue
        keys = jax.random.split(jax.random.key(0), (count, arguments.samples))
        rounds = [
            rounds_of_samples(target, drafter, p, keys[i]) for i, (_, p) in enumerate(prompts)
        ]
        batch, in_turn, apart = np.sum(rounds, 0)
        print(f"{nodes} nodes: {batch / apart:.3f} in a batch, {in_turn / apart:.3f} in turn")


if __name__ == "__main__":
    main()
