"""The int8 KV cache beside the model's own: its memory, its KL divergence and a pass's time.

    python benchmarks/kv_cache.py PROMPTS.jsonl [--context 4000]

The text is the file's prompts, longest first. The two caches take turns.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax import models, text
from specjax._cli import _arguments, _prompts
from specjax._targets import chain

CHUNK, NODES, TURNS = 250, (1, 4, 12), 25


@functools.partial(jax.jit, donate_argnums=1)
def forward(target: Any, cache: Any, tokens: np.ndarray, start: int) -> tuple[Any, jax.Array]:
    one = np.ones(1, np.int32)
    output, cache = target.forward(cache, chain(tokens[None], start * one, len(tokens) * one))
    return cache, jax.nn.log_softmax(output.logits[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=_arguments.DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=4000)
    arguments = parser.parse_args()
    model, context = arguments.model, arguments.context // CHUNK * CHUNK
    prompts = sorted((prompt.text for prompt in _prompts.read_prompts(arguments.prompts)), key=len)
    ids = np.array(text.Tokenizer(model).encode("\n\n".join(reversed(prompts))), np.int32)
    if len(ids) < context:
        parser.error(f"the prompts have only {len(ids)} tokens in all")
    targets = [models.from_pretrained(model, kv_cache_dtype=dtype) for dtype in (None, "int8")]
    caches = [target.init_cache(1, context + max(NODES)) for target in targets]
    own, int8 = (sum(array.nbytes for array in jax.tree.leaves(cache)) for cache in caches)
    print(f"Memory: {own / 1e6:.0f} MB, and {int8 / own:.2f} times that in int8")

    def run(side: int, tokens: np.ndarray, start: int) -> np.ndarray:
        caches[side], logprobs = forward(targets[side], caches[side], tokens, start)
        return np.asarray(logprobs)

    divergences = []
    for start in range(0, context, CHUNK):
        p, q = (run(side, ids[start : start + CHUNK], start) for side in (0, 1))
        divergences.append((np.exp(p) * (p - q)).sum(1).mean())
    print(f"Mean KL: {np.mean(divergences):.2g}; in the worst chunk: {max(divergences):.2g}")

    seconds = np.zeros((TURNS, len(NODES), 2))
    for turn, i, side in np.ndindex(seconds.shape):
        began = time.perf_counter()
        run(side, ids[: NODES[i]], context)
        seconds[turn, i, side] = time.perf_counter() - began
    for nodes, (own, int8) in zip(NODES, np.median(seconds, 0), strict=True):
        print(f"{nodes:3} nodes: {own * 1e3:.0f} ms, and {int8 / own:.2f} times that in int8")


if __name__ == "__main__":
    main()
