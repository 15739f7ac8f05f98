"""Adds up the votes that several sources cast for tokens."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch


def tally(
    tokens: jax.Array, votes: jax.Array, *, implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """From each of S sources' K `tokens` (or -1) and float32 `votes`, both [..., S, K].

    Returns:
        The candidates, int32 [..., S * K]: `tokens` in a row, with -1 in place of a repeat. And
        each source's vote for each of them, float32 [..., S, S * K], which is 0 for a -1.
    """
    return dispatch(implementation, tokens, votes, xla=_xla, ffi=_ffi)


def _xla(tokens: jax.Array, votes: jax.Array) -> tuple[jax.Array, jax.Array]:
    flat = tokens.reshape(*tokens.shape[:-2], -1)
    same = flat[..., None] == flat[..., None, :]
    earlier = jnp.broadcast_to(np.tri(flat.shape[-1], k=-1, dtype=bool), same.shape)
    candidates = jnp.where((same & earlier).any(-1), -1, flat.clip(-1))
    chosen = (tokens[..., None] == candidates[..., None, None, :]) & (tokens[..., None] >= 0)
    return candidates, jnp.where(chosen, votes[..., None], 0).sum(-2)


def _ffi(tokens: jax.Array, votes: jax.Array) -> tuple[jax.Array, jax.Array]:
    *rows, sources, each = tokens.shape
    results = (
        jax.ShapeDtypeStruct((*rows, sources * each), jnp.int32),
        jax.ShapeDtypeStruct((*rows, sources, sources * each), jnp.float32),
    )
    candidates, totals = native.call("tally", results, tokens, votes)
    return candidates, totals
