"""Dense and sparse distributions, with the operations that rejection sampling needs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._util.checks import Arguments
from specjax._util.random import probs_at


class SparseProbs(NamedTuple):
    """R distributions for each request, as M tokens each, such as top-k leaves.

    Attributes:
        probs: floats [B, R, M]. A token that is not listed has probability 0.
        tokens: integers [B, R, M], in any order. A negative one is padding, and repeats add up.
    """

    probs: jax.Array
    tokens: jax.Array


Probs = jax.Array | SparseProbs


def parse_probs(arguments: Arguments, name: str, value: Any, rows: int) -> Probs:
    if isinstance(value, SparseProbs):
        own, shape = Arguments(B=arguments.sizes["B"]), f"B {rows} M"
        probs = own.floats(f"{name}.probs", value.probs, shape).astype(jnp.float32)
        tokens = own.indices(f"{name}.tokens", value.tokens, shape)
        checked: Probs = SparseProbs(jnp.where(tokens >= 0, probs, 0), tokens)
    else:
        checked = arguments.floats(name, value, f"B {rows} V").astype(jnp.float32)
    if weights(checked).shape[-1] == 0:
        raise ValueError(f"{name} must have at least one token in a row, got 0")
    return checked


def weights(probs: Probs) -> jax.Array:
    return probs.probs if isinstance(probs, SparseProbs) else probs


def lookup(probs: Probs, tokens: jax.Array) -> jax.Array:
    """The probabilities [..., T] of `tokens` [..., T]."""
    if not isinstance(probs, SparseProbs):
        return probs_at(probs, tokens)
    same = tokens[..., None] == probs.tokens[..., None, :]
    return jnp.where(same, probs.probs[..., None, :], 0).sum(-1)


def sort_by_token(probs: Probs) -> Probs:
    """Lists each token once, in order, so that a uniform draws what it would from a dense row."""
    if not isinstance(probs, SparseProbs):
        return probs
    tokens = jnp.sort(probs.tokens, axis=-1)
    repeated = (tokens == jnp.roll(tokens, 1, -1)).at[..., 0].set(False)
    tokens = jnp.where(repeated, -1, tokens)
    return SparseProbs(lookup(probs, tokens), tokens)


def align_probs(q: Probs, p: Probs) -> jax.Array:
    """q's probability for each entry of p."""
    if isinstance(p, SparseProbs):
        return lookup(q, p.tokens)
    if not isinstance(q, SparseProbs):
        return q
    rows = jnp.indices(q.tokens.shape, jnp.int32, sparse=True)[:-1]
    at = jnp.zeros_like(p).at[(*rows, q.tokens)]
    return at.add(q.probs, mode="drop", wrap_negative_indices=False)
