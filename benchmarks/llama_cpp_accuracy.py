"""Each side's KL divergence from the float32 model, on the same texts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from specjax import models

TEXTS, POSITIONS = 2, 256


def choose_texts(prompts: list[list[int]]) -> list[list[int]]:
    """The ends of the longest prompts: their beginnings are all the same chat template."""
    return [prompt[-POSITIONS:] for prompt in sorted(prompts, key=len)[-TEXTS:]]


def logits_of(target: Any, text: list[int]) -> np.ndarray:
    """float32 [len(text), V]."""
    block = specjax.Block.from_tree([text], [list(range(-1, len(text) - 1))], [0])

    @jax.jit
    def forward(target: Any, block: specjax.Block) -> jax.Array:
        return target.forward(target.init_cache(1, len(text)), block)[0].logits[0]

    return np.asarray(forward(target, block), np.float32)


def reference(model: str, texts: list[list[int]], file: Path) -> np.ndarray:
    """The float32 model's logits for all the texts, which `file` keeps for the next run."""
    tokens = np.concatenate(texts)
    if not (file.exists() and np.array_equal(np.load(file)["tokens"], tokens)):
        target = models.from_pretrained(model, dtype=jnp.float32)
        np.savez(file, tokens=tokens, logits=np.concatenate([logits_of(target, x) for x in texts]))
    return np.load(file)["logits"]


def mean_kl(
    exact: np.ndarray, logits: Callable[[list[int]], np.ndarray], texts: list[list[int]]
) -> float:
    """In nats, over every position."""
    p, q = (jax.nn.log_softmax(x) for x in (exact, np.concatenate(list(map(logits, texts)))))
    return float((jnp.exp(p) * (p - q)).sum(-1).mean())
