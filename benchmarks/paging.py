"""What pages cost at batch 1: a round's time with a paged cache, over that with a dense one.

    python benchmarks/paging.py [--context 400] [--rounds 40]

All caches decode the same prompt a round at a time and in turn, so that a slow spell on the machine
falls on them alike. The pool is fresh, so a request's pages are neighbours; in the "scattered"
rows they are shuffled, as after long use.
"""

import argparse
import dataclasses
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from specjax import drafters, models, text
from specjax._cli._arguments import DEFAULT_MODEL
from specjax._engine.generate import jitted_step

SENTENCE = "Explain how a hash table works, and then write one in Python. "


def scattered(state: specjax.State) -> specjax.State:
    """The same keys and values in randomly chosen pages."""

    def shuffle(part: Any) -> Any:
        new, table = np.random.default_rng(0).permutation(part.pages), np.asarray(part.table)
        slots = np.argsort(new)[:, None] * part.page_size + np.arange(part.page_size)
        kv = np.asarray(part.kv).take(slots.ravel(), 4)
        table = np.where(table >= 0, new[table], -1).astype(np.int32)
        return dataclasses.replace(part, kv=jnp.array(kv), table=jnp.array(table))

    state = jax.tree.map(jnp.copy, state)  # each state will be donated
    return dataclasses.replace(state, cache=tuple(map(shuffle, state.cache)))


def compare(dense: Any, drafter: Any, prompt: list[int], rounds: int, sizes: list[int]) -> None:
    options = {"max_new_tokens": 8 * rounds, "eos_token_ids": (), "adaptive": False}
    runs = {"dense": (dense, specjax.init(dense, drafter, [prompt], **options))}
    for size in sizes:
        paged = dense.paged(pages=-(-2 * (len(prompt) + 8 * rounds) // size), page_size=size)
        state = specjax.init(paged, drafter, [prompt], **options)
        runs[f"pages of {size}"] = paged, state
        runs[f"pages of {size}, scattered"] = paged, scattered(state)

    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + rounds):
        for name, (target, state) in runs.items():
            began = time.perf_counter()
            runs[name] = target, jax.block_until_ready(jitted_step(target, drafter, state))[0]
            seconds[name].append(time.perf_counter() - began)
    for name, (_, state) in runs.items():
        np.testing.assert_array_equal(state.text, runs["dense"][1].text)
        ratio = np.median(np.divide(seconds[name], seconds["dense"])[1:])
        print(f"  {name:26}{1e3 * np.median(seconds[name][1:]):7.1f} ms  {ratio:.3f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--page-sizes", type=int, nargs="+", default=[16, 1])
    arguments = parser.parse_args()
    target = models.from_pretrained(arguments.model)
    prompt = text.Tokenizer(arguments.model).encode(SENTENCE * arguments.context)
    for name, drafter in {"plain": None, "Recycle, 8 nodes": drafters.Recycle(8)}.items():
        print(f"{name}, after {arguments.context} tokens:")
        compare(
            target, drafter, prompt[: arguments.context], arguments.rounds, arguments.page_sizes
        )


if __name__ == "__main__":
    main()
