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

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._sampling.noise import Noise, gumbel_of, hash_counter, token_uniform
from specjax._sampling.ranking import top_k
from specjax._util.indexing import take
from specjax.drafters._successors import context_keys, look_up, slots_of

_MAX_TEMPERATURE = 1.5  # the network has seen no higher temperature


class Contexts(NamedTuple):
    """T contexts for each request, after which tokens are to be predicted."""

    keys: jax.Array  # uint32 [B, T, S]
    windows: jax.Array  # int32 [B, T, WINDOW], newest token first
    noise: jax.Array  # uint32 [B, T, 2]: the next position's, from `hash_counter`
    temperature: jax.Array  # float32 [B]

    @classmethod
    def of(
        cls, windows: jax.Array, positions: jax.Array, request: jax.Array, noise: Noise | None
    ) -> "Contexts":
        """`positions` [B, T] are those of the contexts' newest tokens."""
        keys = context_keys(windows, positions, request)
        if noise is None:
            words = jnp.zeros((*positions.shape, 2), jnp.uint32)
            return cls(keys, windows, words, jnp.zeros(len(keys), jnp.float32))
        words = jnp.stack(hash_counter(noise.seeds[:, :1], noise.seeds[:, 1:], positions + 1), -1)
        return cls(keys, windows, words, noise.sampling.temperature.clip(max=_MAX_TEMPERATURE))


class Evidence(NamedTuple):
    """The network's input features, for C candidate tokens after each of T contexts."""

    tokens: jax.Array  # int32 [B, T, C]; -1 for an empty or repeated one
    # float32 [B, T, S + 3, C]: each source's score; Gumbel noise; whether the token is the
    # context's newest, and whether it is in its window
    for_token: jax.Array
    for_context: jax.Array  # float32 [B, T, 3 S + 1]: each source's confidence; temperature


def likeliest_successors(
    table: jax.Array,
    contexts: Contexts,
    live: jax.Array,
    count: int,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """The tokens [B, T, count] after each `live` context, and their chances, which pad with 0."""
    weights = _load_weights()

    def xla(table: jax.Array, contexts: Contexts, live: jax.Array) -> tuple[jax.Array, jax.Array]:
        evidence = gather_evidence(table, contexts)
        chances = jnp.exp(log_chances(evidence, weights)[..., :-1])
        chances, best = top_k(chances, count, live, implementation=implementation or "xla")
        return jnp.where(chances > 0, take(evidence.tokens, best), -1), chances.clip(0)

    def ffi(table: jax.Array, contexts: Contexts, live: jax.Array) -> tuple[jax.Array, jax.Array]:
        results = [jax.ShapeDtypeStruct((*live.shape, count), t) for t in (jnp.int32, jnp.float32)]
        keys, *rest = contexts
        layers: Any = (weights[name] for name in ("token", "context", "bias", "out"))
        operands = table, keys, slots_of(table, keys), live, *rest, *layers
        tokens, chances = native.call("likeliest_successors", results, *operands)
        return tokens, chances

    return dispatch(implementation, table, contexts, live, xla=xla, ffi=ffi)


def gather_evidence(table: jax.Array, contexts: Contexts) -> Evidence:
    entries = look_up(table, contexts.keys)
    offered = jnp.where(entries.probs > 0, entries.tokens, -1)
    tokens, scores = _merge_candidates(offered, jnp.sqrt(entries.probs))
    temperature = jnp.broadcast_to(contexts.temperature[:, None, None], (*tokens.shape[:2], 1))
    uniform = token_uniform(contexts.noise[..., :1], contexts.noise[..., 1:], tokens)
    repeats = tokens[..., None] == contexts.windows[:, :, None]
    others = temperature * gumbel_of(uniform) / 4, repeats[..., 0], repeats.any(-1)
    for_token = jnp.concatenate([scores, jnp.stack(others, 2, dtype=jnp.float32)], 2)
    counts = entries.counts.astype(jnp.float32)
    confidence = counts.clip(max=1), (counts - 1).clip(0) / (counts + 3), entries.probs[..., 0]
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


def _merge_candidates(tokens: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From [..., S, K]: the tokens [..., S * K] with -1 for a repeat, and each source's scores."""
    flat = tokens.reshape(*tokens.shape[:-2], -1)
    same = flat[..., None] == flat[..., None, :]
    earlier = jnp.broadcast_to(np.tri(flat.shape[-1], k=-1, dtype=bool), same.shape)
    candidates = jnp.where((same & earlier).any(-1), -1, flat)
    chosen = (tokens[..., None] == candidates[..., None, None, :]) & (tokens[..., None] >= 0)
    return candidates, jnp.where(chosen, scores[..., None], 0).sum(-2)


@functools.cache
def _load_weights() -> dict[str, np.ndarray]:
    stored = json.loads((resources.files("specjax.drafters") / "_chances.json").read_bytes())
    return {name: np.array(values, np.float32) for name, values in stored.items()}
