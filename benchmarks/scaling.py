"""How a round's time grows with the batch, the context and the capacity.

    python benchmarks/scaling.py [--model MODEL]

A round's time does not depend on what the cache holds, so long contexts are set, not prefilled.
"""

import argparse
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from specjax import drafters, models, text
from specjax._cli._arguments import DEFAULT_MODEL
from specjax._engine.generate import jitted_step, run
from specjax._util.records import record

BATCHES, CONTEXTS, NODES, REPEATS = (1, 4, 16), (400, 4000), 12, 7
PROMPT = "Explain how a hash table works, and then write one in Python."


@record
class Full(drafters.Recycle):
    """Recycle, with its unused nodes hung from the root, so that every node is run."""

    def propose(self, state: Any, context: specjax.Context) -> Any:
        state, tree = super().propose(state, context)
        return state, specjax.Proposal(tree.tokens, tree.parents.clip(0), jnp.ones_like(tree.valid))


def round_timer(target: Any, drafter: Any, batch: int, context: int) -> Callable[[], float]:
    options = {"max_new_tokens": 9999, "capacity": context + 128, "eos_token_ids": ()}
    state = specjax.init(target, drafter, [[1]] * batch, adaptive=False, **options)
    tokens = np.random.default_rng(0).integers(100, 10_000, state.text.shape, np.int32)
    lengths = jnp.full(batch, context, jnp.int32)
    state = dataclasses.replace(state, text=jnp.asarray(tokens), lengths=lengths)
    state = state.with_progress(committed=lengths - 1)

    def seconds() -> float:
        nonlocal state
        began = time.perf_counter()
        state, info = jax.block_until_ready(jitted_step(target, drafter, state))
        elapsed = time.perf_counter() - began
        assert np.asarray(info.tree.valid).all()
        return elapsed

    seconds()
    return seconds


def capacity_ratio(target: Any, drafter: Any, prompt: list[int]) -> float:
    """The time to decode one text with a capacity of 5,120, over that with 512."""
    seconds: dict[int, list[float]] = {512: [], 5120: []}
    outputs = set()
    for _, capacity in itertools.product(range(1 + REPEATS), seconds):
        state = specjax.init(target, drafter, [prompt], max_new_tokens=48, capacity=capacity)
        jax.block_until_ready(state)
        began = time.perf_counter()
        state = jax.block_until_ready(run(target, drafter, state))
        seconds[capacity].append(time.perf_counter() - began)
        outputs.add(np.asarray(state.result().tokens).tobytes())
    assert len(outputs) == 1
    return statistics.median(np.divide(seconds[5120], seconds[512])[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    target, ways = models.from_pretrained(model), {"plain": None, f"{NODES} nodes": Full(NODES)}
    for context, batch in itertools.product(CONTEXTS, BATCHES):
        timers = [round_timer(target, drafter, batch, context) for drafter in ways.values()]
        times = 1e3 * np.median([[t() for t in timers] for _ in range(REPEATS)], axis=0)
        print(f"context {context}, batch {batch}: {times.round(1)} ms for {list(ways)}")
        del timers
    prompt = text.Tokenizer(model).encode_chat([{"role": "user", "content": PROMPT}])
    for drafter in (drafters.Recycle(), drafters.Lookup()):
        ratio = capacity_ratio(target, drafter, prompt)
        print(f"ten times the capacity, {drafter}: {ratio:.3f}x the time")


if __name__ == "__main__":
    main()
