"""Speculative over plain decoding by batch size and category, taking turns every few rounds.

    python benchmarks/batches.py PROMPTS.jsonl --batches 1 2 --categories chat --fresh
    python benchmarks/batches.py PROMPTS.jsonl --batches 4 8 16 --drafter corrupted-recycle

A batch is of one category, and runs until its last request ends. If the file has too few prompts
for one, it is filled with the same prompts under another system message, and so with other answers.
Prefill is left out. Every output is compared with plain decoding's.
"""

import argparse
import collections
import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from specjax import text
from specjax._capabilities import DrafterCapabilities
from specjax._cli import _arguments, _loading, _prompts
from specjax._engine.generate import decode_loop
from specjax._util.records import record, static

# Spec-Bench's other categories are MT-Bench's open-ended chat prompts.
TASKS = "translation", "summarization", "qa", "math_reasoning", "rag"
SYSTEM_MESSAGES = None, "You are a terse expert.", "Answer for a child.", "Answer like a poet."
ROUNDS_A_TURN = 8  # about as many as `generate` runs in one call


@record
class Corrupted:
    """Does all of a drafter's work and claims its chances, but proposes other tokens."""

    drafter: Any
    vocab_size: int = static()

    def __getattr__(self, name: str) -> Any:
        if name in ("nodes", "init", "observe", *DrafterCapabilities.declared()):
            return getattr(self.drafter, name)
        raise AttributeError(name)

    def propose(self, state: Any, context: specjax.Context) -> Any:
        state, proposal = self.drafter.propose(state, context)
        tokens = (proposal.tokens + 20_011) % self.vocab_size
        return state, dataclasses.replace(proposal, tokens=tokens)


def race(target: Any, drafter: Any, prompts: list[list[int]], **options: Any) -> tuple[Any, ...]:
    """The seconds that plain and speculative decoding took, and the latter's result."""
    plain_options = options | {"memory": None}
    ways, seconds = (None, drafter), np.zeros(2)
    states = [specjax.init(target, None, prompts, **plain_options)]
    states += [specjax.init(target, drafter, prompts, **options)]
    states = [decode_loop(target, way, state, 0) for way, state in zip(ways, states, strict=True)]
    while sides := [side for side in (0, 1) if np.asarray(states[side].running).any()]:
        side = min(sides, key=lambda side: np.asarray(states[side].lengths).sum())
        began = time.perf_counter()
        states[side] = decode_loop(target, ways[side], states[side], ROUNDS_A_TURN)
        jax.block_until_ready(states[side])
        seconds[side] += time.perf_counter() - began
    plain, own = (state.result() for state in states)
    assert np.array_equal(plain.tokens, own.tokens), "the outputs differ"
    return seconds, own


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=_arguments.DEFAULT_MODEL)
    parser.add_argument("--drafter", default="recycle", help="may start with corrupted-")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--categories", nargs="+", default=["chat", *TASKS])
    parser.add_argument("--limit", type=int, default=8, help="prompts of each category")
    parser.add_argument("--budget", type=int, default=128, help="new tokens for each prompt")
    parser.add_argument("--fresh", action="store_true", help="empty the tables for each batch")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model, name = arguments.model, arguments.drafter.removeprefix("corrupted-")
    target, tokenizer = _loading.load_model(model), text.Tokenizer(model)
    drafter = _loading.load_drafter(name, target, model)
    drafter = drafter if name == arguments.drafter else Corrupted(drafter, target.vocab_size)
    groups = collections.defaultdict(list)
    for prompt in _prompts.read_prompts(arguments.prompts):
        groups[prompt.category if prompt.category in TASKS else "chat"].append(prompt.text)

    def encode(prompt: str, system: str | None) -> list[int]:
        first = [{"role": "system", "content": system}] if system else []
        return tokenizer.encode_chat([*first, {"role": "user", "content": prompt}])

    for batch in arguments.batches:
        memory, total = None, np.zeros(2)
        for category in arguments.categories:
            prompts = [encode(p, system) for system in SYSTEM_MESSAGES for p in groups[category]]
            seconds, tokens, rounds = np.zeros(2), 0, 0
            for first in range(0, max(batch, min(arguments.limit, len(groups[category]))), batch):
                options = {"max_new_tokens": arguments.budget, "capacity": 2048, "memory": memory}
                took, result = race(target, drafter, prompts[first : first + batch], **options)
                memory = None if arguments.fresh else result.memory
                tokens, rounds = tokens + (result.lengths - 1).sum(), rounds + result.rounds.sum()
                seconds += took
            total += seconds
            print(
                f"batch {batch:2}  {category:15} {seconds[0] / seconds[1]:.3f}x plain's"
                f" {tokens / seconds[0]:.0f} tokens/s, {tokens / rounds:.2f} a round",
                flush=True,
            )
        print(f"batch {batch:2}  {'all':15} {total[0] / total[1]:.3f}x")


if __name__ == "__main__":
    main()
