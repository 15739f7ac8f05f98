"""Random numbers that depend only on a request's key, a position and a token id."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._sampling.options import Sampling, parse_sampling
from specjax._util.random import BELOW_ONE, request_seeds
from specjax._util.records import record


@record
class Noise:
    """The Gumbel noise under which the target draws: it picks the largest `logit / T + noise`.

    A drafter that ranks its candidates the same way is accepted more often. Get one from
    `Context.noise`.

    Attributes:
        sampling: the requests' options, each as an array [B].
    """

    seeds: jax.Array  # uint32 [B, 2]
    sampling: Sampling

    def gumbel(self, positions: jax.Array, tokens: jax.Array) -> jax.Array:
        """float32 [B, R, K], for `tokens` [B, R, K] (or [1, 1, K]) at `positions` [B, R]."""
        return gumbel_of(uniform(self, positions, tokens))


def gumbel_of(uniforms: jax.Array) -> jax.Array:
    # Small uniforms give the largest noise, and `log1p` keeps their precision.
    return -jnp.log(-jnp.log1p(-uniforms))


def uniform(noise: Noise, positions: jax.Array, tokens: jax.Array) -> jax.Array:
    """In (0, 1). A hash rather than a stream, so that any one token's value costs a few cycles."""
    first, second = hash_counter(noise.seeds[:, :1], noise.seeds[:, 1:], positions)
    return token_uniform(first[..., None], second[..., None], tokens)


def token_uniform(first: jax.Array, second: jax.Array, tokens: jax.Array) -> jax.Array:
    """`uniform`, from the two words that `hash_counter` gives for a position."""
    bits = _mix(_mix(tokens.astype(jnp.uint32) ^ first) + second)
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, BELOW_ONE)


def fork(noise: Noise, stream: jax.Array) -> Noise:
    """Independent noise for each `stream` [B] from 0 on."""
    # Positions are never negative, so a negative counter cannot collide with one.
    seeds = hash_counter(noise.seeds[:, :1], noise.seeds[:, 1:], ~stream[:, None])
    return Noise(jnp.concatenate(seeds, 1), noise.sampling)


def hash_counter(
    low: jax.Array, high: jax.Array, counter: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Two uint32 words from the two of a request's seed and a counter, such as a position."""
    counter = counter.astype(jnp.uint32)
    return _mix(_mix(counter + low) ^ high), _mix(_mix(counter ^ high) + low)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half the output."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def parse_noise(sampling: Sampling | None, key: Any, batch: int, vocab_size: int) -> Noise | None:
    """The checked options with each request's seeds, or None if there are no options."""
    seeds = np.zeros((batch, 2), np.uint32) if key is None else request_seeds(key, batch)
    if sampling is None:
        return None
    return Noise(jnp.asarray(seeds), parse_sampling(sampling, batch, vocab_size, key is not None))
