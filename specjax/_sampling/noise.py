"""Random numbers that depend only on a request's key, a position and a token id."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._record import record
from specjax._sampling.options import Sampling, read_sampling

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


@record
class Noise:
    """The Gumbel noise under which the target draws: it picks the largest `logit / T + noise`.

    A drafter that ranks its candidates the same way is accepted more often.

    Attributes:
        seeds: uint32 [B, 2].
        sampling: the options, each as an array [B].
    """

    seeds: jax.Array
    sampling: Sampling

    def gumbel(self, positions: jax.Array, tokens: jax.Array) -> jax.Array:
        """float32 [B, R, K], for `tokens` [B, R, K] (or [1, 1, K]) at `positions` [B, R]."""
        # Small uniforms are the ones that win, and `log1p` keeps all 32 of their bits.
        return -jnp.log(-jnp.log1p(-uniform(self, positions, tokens)))


def uniform(noise: Noise, positions: jax.Array, tokens: jax.Array) -> jax.Array:
    """In (0, 1). A hash rather than a stream, so that any one token's value costs a few cycles."""
    first, second = _keyed(noise, positions)
    bits = _mix(_mix(tokens.astype(jnp.uint32) ^ first[..., None]) + second[..., None])
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, _BELOW_ONE)


def fork(noise: Noise, stream: jax.Array) -> Noise:
    """Independent noise for each `stream` [B] from 0 on."""
    # Positions are never negative, so these counters are no position's.
    return Noise(jnp.concatenate(_keyed(noise, ~stream[:, None]), 1), noise.sampling)


def _keyed(noise: Noise, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    low, high, counter = noise.seeds[:, :1], noise.seeds[:, 1:], counter.astype(jnp.uint32)
    return _mix(_mix(counter + low) ^ high), _mix(_mix(counter ^ high) + low)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half the output."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def read_noise(sampling: Sampling | None, key: Any, batch: int, vocab_size: int) -> Noise | None:
    """The checked options with each request's seeds, or None if there are no options."""
    seeds = np.zeros((batch, 2), np.uint32) if key is None else _read_key(key, batch)
    if sampling is None:
        return None
    return Noise(jnp.asarray(seeds), read_sampling(sampling, batch, vocab_size, key is not None))


def _read_key(key: Any, batch: int) -> jax.Array:
    """uint32 [B, 2] from one key for each request, or from one key folded with each index."""
    if not (hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        if getattr(key, "dtype", None) != np.uint32 or key.ndim == 0:
            raise TypeError(f"key must be a JAX key, such as jax.random.key(0), got {key!r}")
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (batch,)):
        raise ValueError(f"key must be one key or B={batch} of them, got shape {list(key.shape)}")
    return _seeds(key, np.arange(batch, dtype=np.uint32))


@jax.jit
def _seeds(key: jax.Array, rows: jax.Array) -> jax.Array:
    if key.ndim == 0:  # not `vmap`, under which some kinds of key depend on their neighbours
        key = jax.lax.map(lambda row: jax.random.fold_in(key, row), rows)

    def digest(words: jax.Array) -> jax.Array:
        digested = jax.random.key(0, impl="threefry2x32")
        for word in words:
            digested = jax.random.fold_in(digested, word)
        return jax.random.key_data(digested)

    return jax.vmap(digest)(jax.random.key_data(key))
