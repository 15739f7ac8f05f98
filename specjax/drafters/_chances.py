"""Estimates the probability that the target accepts each of Recycle's candidate tokens.

A network with one small hidden layer weighs the sources against each other. It sees only their
probabilities and counts, never a token id, so it serves any model and tokenizer. Its weights come
from `benchmarks/fit_recycle.py`.
"""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.dispatch import Implementation
from specjax._sampling.noise import Noise
from specjax.drafters._candidates import merge_candidates
from specjax.drafters._successors import Entries

_MAX_TEMPERATURE = 1.5  # the network has seen no higher temperature


class Evidence(NamedTuple):
    """The network's input features, for C candidate tokens after each of T contexts."""

    tokens: jax.Array  # int32 [B, T, C]; -1 for an empty or repeated one
    for_token: jax.Array  # float32 [B, T, S + 1, C]: each source's score, then Gumbel noise
    for_context: jax.Array  # float32 [B, T, 3 S + 1]: each source's confidence; temperature


def gather_evidence(
    entries: Entries, noise: Noise | None, positions: jax.Array, implementation: Implementation
) -> Evidence:
    """`positions` [B, T] are those of the contexts' newest tokens."""
    offered = jnp.where(entries.probs > 0, entries.tokens, -1)
    tokens, scores = merge_candidates(
        offered, jnp.sqrt(entries.probs), implementation=implementation
    )
    temperature = jnp.zeros((*positions.shape, 1), jnp.float32)
    gumbel = jnp.zeros_like(tokens, jnp.float32)
    if noise is not None:
        temperature += noise.sampling.temperature.clip(max=_MAX_TEMPERATURE)[:, None, None]
        gumbel = temperature * noise.gumbel(positions + 1, tokens) / 4
    counts = entries.counts.astype(jnp.float32)
    confidence = counts.clip(max=1), (counts - 1).clip(0) / (counts + 3), entries.probs[..., 0]
    for_token = jnp.concatenate([scores, gumbel[:, :, None]], 2)
    return Evidence(tokens, for_token, jnp.concatenate([*confidence, temperature], -1))


def log_chances(evidence: Evidence, weights: dict[str, Any]) -> jax.Array:
    """float32 [B, T, C + 1], the last being the chance that the target picks none of them."""
    per_token = evidence.for_token.swapaxes(2, 3) @ weights["token"]
    per_context = evidence.for_context @ weights["context"] + weights["bias"][None, None]
    # Unit 0 is a linear skip connection: to a token's score, and from the context to "none".
    hidden = jax.nn.relu(per_token[..., 1:] + per_context[:, :, None, 1:])
    scores = per_token[..., 0] + hidden @ weights["out"]
    scores = jnp.where(evidence.tokens >= 0, scores, -jnp.inf)
    return jax.nn.log_softmax(jnp.concatenate([scores, per_context[..., :1]], -1))


def chances(evidence: Evidence) -> jax.Array:
    """float32 [B, T, C], under the weights that ship with specjax."""
    return jnp.exp(log_chances(evidence, _load_weights())[..., :-1])


@functools.cache
def _load_weights() -> dict[str, np.ndarray]:
    stored = json.loads((resources.files("specjax.drafters") / "_chances.json").read_bytes())
    return {name: np.array(values, np.float32) for name, values in stored.items()}
