"""Uniform numbers for the sampling rules, and drawing a token with one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._util.checks import Arguments, is_traced
from specjax._util.indexing import first_true

BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def parse_uniforms(arguments: Arguments, name: str, value: Any, shape: str) -> jax.Array:
    uniforms = arguments.floats(name, value, shape).astype(jnp.float32)
    if not is_traced(value):
        given = np.asarray(value)
        if (outside := given[~((given >= 0) & (given < 1))]).size:
            raise ValueError(f"{name} must be at least 0 and below 1, got {outside[0]}")
    # Rounding to float32 can reach 1.
    return uniforms.clip(0, BELOW_ONE)


def uniforms_from(key: Any, uniforms: Any, batch: int, columns: int) -> jax.Array:
    """float32 [batch, columns]. A single key means `fold_in(key, i)` for the i-th request."""
    if (key is None) == (uniforms is None):
        got = "neither" if key is None else "both"
        raise ValueError(f"exactly one of key and uniforms must be given, got {got}")
    if key is None:
        return parse_uniforms(Arguments(B=batch), "uniforms", uniforms, f"B {columns}")
    keys = jax.random.wrap_key_data(request_seeds(key, batch), impl="threefry2x32")
    return jax.vmap(lambda key: jax.random.uniform(key, (columns,), jnp.float32))(keys)


def request_seeds(key: Any, batch: int) -> jax.Array:
    """uint32 [B, 2], from a key of any kind for each request or from `fold_in(key, i)`.

    Keys are hashed to seeds because under `vmap` an `rbg` key's values depend on the whole batch.
    """
    dtype = getattr(key, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if dtype is None or dtype != np.uint32 or key.ndim == 0:
            raise TypeError(f"key must be a JAX key, such as jax.random.key(0), got {key!r}")
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (batch,)):
        raise ValueError(f"key must have shape [] or [B={batch}], got {list(key.shape)}")
    return _seeds(key, np.arange(batch, dtype=np.uint32))


@jax.jit
def _seeds(key: jax.Array, rows: jax.Array) -> jax.Array:
    if key.ndim == 0:
        fold = functools.partial(jax.random.fold_in, key)
        folds_by_drawing = jax.random.key_impl(key) == "unsafe_rbg"
        key = jax.lax.map(fold, rows) if folds_by_drawing else jax.vmap(fold)(rows)

    def digest(words: jax.Array) -> jax.Array:
        digested = jax.random.key(0, impl="threefry2x32")
        for word in words:
            digested = jax.random.fold_in(digested, word)
        return jax.random.key_data(digested)

    return jax.vmap(digest)(jax.random.key_data(key))


def total_mass(weights: jax.Array) -> jax.Array:
    """The sum of each row; NaN for one that is empty, or has a negative or non-finite entry."""
    total = jnp.where(weights >= 0, weights, jnp.nan).sum(-1)
    return jnp.where((total > 0) & (total < jnp.inf), total, jnp.nan)


def draw(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """For `weights` [B, V], the first index whose cumulative weight exceeds `uniform` [B] of all.

    Only an index of positive weight is drawn: the last one if rounding runs off the end, and -1
    if there is none.
    """
    cumulative, possible = weights.cumsum(-1), weights > 0
    first = first_true(possible & (cumulative > uniform[:, None] * cumulative[:, -1:]))
    index = jax.lax.broadcasted_iota(jnp.int32, weights.shape, 1)
    return jnp.where(first >= 0, first, jnp.where(possible, index, -1).max(-1))


def draw_residual(residual: jax.Array, probs: jax.Array, uniform: jax.Array) -> jax.Array:
    """Draws from `residual`, or from `probs` where rounding has left it no mass."""
    return draw(jnp.where((residual > 0).any(-1, keepdims=True), residual, probs), uniform)


def row_at(rows: jax.Array, index: jax.Array) -> jax.Array:
    """`rows[b, index[b]]`, for an index that is in range."""
    return rows[jnp.arange(len(rows), dtype=jnp.int32), index]


def probs_at(probs: jax.Array, tokens: jax.Array) -> jax.Array:
    """`probs[..., tokens[..., j]]`, or 0 for a token outside the vocabulary."""
    return jnp.take_along_axis(
        probs, tokens, axis=-1, mode="fill", fill_value=0, wrap_negative_indices=False
    )
