"""The chance that the target picks each token that the sources offer."""

import jax
import jax.numpy as jnp

from specjax.drafters._successors import Entries


def chances(entries: Entries) -> tuple[jax.Array, jax.Array]:
    shape = *entries.counts.shape[:2], -1
    tokens = entries.tokens.reshape(shape)
    weight = jnp.array([1, 2, 3, 0.3, 0.5, 0.2, 0.7, 1.5, 4, 8], jnp.float32)
    votes = (entries.probs * weight[:, None]).reshape(shape)
    same = (tokens[..., None] == tokens[..., None, :]) & (votes > 0)[..., None, :]
    first = (votes > 0) & ~(same & jnp.tri(tokens.shape[-1], k=-1, dtype=bool)).any(-1)
    total = jnp.where(same, votes[..., None, :], 0).sum(-1)
    return tokens, jnp.where(first, total, 0) / (votes.sum(-1, keepdims=True) + 1.5)
