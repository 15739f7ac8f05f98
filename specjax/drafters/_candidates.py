"""Merges the candidate tokens of several sources, and keeps each source's scores."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch


def merge_candidates(
    tokens: jax.Array, scores: jax.Array, *, implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """Takes each of S sources' K `tokens` (or -1) and float32 `scores`, both [..., S, K].

    Returns:
        The candidates, int32 [..., S * K]: `tokens` flattened, with -1 in place of a repeat. And
        each source's score for each of them, float32 [..., S, S * K], which is 0 for a -1.
    """
    return dispatch(implementation, tokens, scores, xla=_xla, ffi=_ffi)


def _xla(tokens: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    flat = tokens.reshape(*tokens.shape[:-2], -1)
    same = flat[..., None] == flat[..., None, :]
    earlier = jnp.broadcast_to(np.tri(flat.shape[-1], k=-1, dtype=bool), same.shape)
    candidates = jnp.where((same & earlier).any(-1), -1, flat.clip(-1))
    chosen = (tokens[..., None] == candidates[..., None, None, :]) & (tokens[..., None] >= 0)
    return candidates, jnp.where(chosen, scores[..., None], 0).sum(-2)


def _ffi(tokens: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    *rows, sources, each = tokens.shape
    results = (
        jax.ShapeDtypeStruct((*rows, sources * each), jnp.int32),
        jax.ShapeDtypeStruct((*rows, sources, sources * each), jnp.float32),
    )
    candidates, totals = native.call("merge_candidates", results, tokens, scores)
    return candidates, totals
