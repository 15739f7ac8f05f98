"""Temperature, top-k, top-p and min-p, and the draw itself, without sorting the vocabulary."""

import functools

import jax
import jax.numpy as jnp

from specjax._backends.dispatch import Implementation
from specjax._sampling.noise import Noise
from specjax._sampling.options import Sampling
from specjax._sampling.ranking import argmax, top_k
from specjax._util.indexing import take

_HEAD = 64  # what truncation keeps nearly always lies among this many best tokens


def draw(
    logits: jax.Array,
    noise: Noise,
    positions: jax.Array,
    live: jax.Array,
    implementation: Implementation,
) -> jax.Array:
    """A token [B, R] from each `live` row of `logits` [B, R, V], or -1 if the row is unsound.

    `positions` [B, R] are those that the drawn tokens will have.
    """
    greedy = argmax(logits, live, implementation=implementation)
    sampled = (greedy >= 0) & (noise.sampling.temperature > 0)[:, None]

    def drawn() -> jax.Array:
        _, best = gumbel_top_k(logits, 1, noise, positions, sampled, implementation)
        return jnp.where(sampled, best[..., 0], greedy)

    return jax.lax.cond(sampled.any(), drawn, lambda: greedy)


def gumbel_top_k(
    logits: jax.Array,
    count: int,
    noise: Noise,
    positions: jax.Array,
    live: jax.Array,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """The scores and ids [B, R, count] of the best tokens under the noise: first, the draw.

    It looks at the `_HEAD` likeliest tokens, and at all only in a row where truncation keeps more.
    """
    best_of = functools.partial(top_k, implementation=implementation)
    sampling, vocab_size = noise.sampling, logits.shape[-1]
    head, ids = best_of(logits, min(max(_HEAD, count), vocab_size), live)
    peak = head[..., :1]
    head, scaled = _scaled(head, peak, sampling), _scaled(logits, peak, sampling)
    kept, settled = _truncate_head(head, jnp.exp(scaled).sum(-1, keepdims=True), sampling)
    noisy = jnp.where(kept, head + noise.gumbel(positions, ids), -jnp.inf)
    scores, places = best_of(noisy, count, live)
    from_head, open_rows = (scores, take(ids, places)), live & ~settled

    def from_all() -> tuple[jax.Array, jax.Array]:
        every = jnp.arange(vocab_size, dtype=jnp.int32)[None, None]
        truncated = _truncate(_scaled(logits, peak, sampling), sampling)
        best = best_of(truncated + noise.gumbel(positions, every), count, open_rows)
        return jax.tree.map(functools.partial(jnp.where, open_rows[..., None]), best, from_head)

    return jax.lax.cond(open_rows.any(), from_all, lambda: from_head)


def log_probabilities(logits: jax.Array, sampling: Sampling | None) -> jax.Array:
    """float32 [B, R, V]: the distribution that `draw` follows; NaN throughout an unsound row."""
    greedy = argmax(logits, jnp.ones(logits.shape[:2], bool), implementation="xla")[..., None]
    kept = jnp.where(jnp.arange(logits.shape[-1])[None, None] == greedy, jnp.float32(0), -jnp.inf)
    if sampling is not None:
        truncated = _truncate(_scaled(logits, take(logits, greedy), sampling), sampling)
        kept = jnp.where(_each(sampling.temperature) > 0, truncated, kept)
    return jnp.where(greedy >= 0, jax.nn.log_softmax(kept), jnp.nan)


def _each(option: jax.Array) -> jax.Array:
    return option[:, None, None]


def _scaled(logits: jax.Array, peak: jax.Array, sampling: Sampling) -> jax.Array:
    """Over the temperature, with the best at 0, so that neither +inf nor a tiny one overflows."""
    temperature = _each(sampling.temperature)
    return jnp.where(
        logits == peak, 0, (logits - peak) / jnp.where(temperature > 0, temperature, 1)
    )


def _truncate_head(
    head: jax.Array, total: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    """Which of the best tokens are kept, and whether that settles it: no other token is."""
    k, p, size = _each(sampling.top_k), _each(sampling.top_p), head.shape[-1]
    weights, k_in_head = jnp.exp(head), (k > 0) & (k <= size)
    kept = ~k_in_head | (jnp.arange(size)[None, None] < k)
    total = jnp.where(k_in_head, jnp.where(kept, weights, 0).sum(-1, keepdims=True), total)
    kept &= (p == 1) | (weights.cumsum(-1) - weights < p * total)
    kept &= (weights >= _each(sampling.min_p)) & (head > -jnp.inf)
    total_known = (k <= size) | (p == 1)
    return kept, ((k_in_head | ~kept[..., -1:]) & total_known)[..., 0]


def _truncate(scaled: jax.Array, sampling: Sampling) -> jax.Array:
    """With -inf for every token that top-k, top-p or min-p removes."""
    k, p = _each(sampling.top_k), _each(sampling.top_p)
    scaled = _keep_best(scaled, jnp.ones_like(scaled), k.astype(jnp.float32), k > 0)
    weights = jnp.exp(scaled)
    scaled = _keep_best(scaled, weights, p * weights.sum(-1, keepdims=True), p < 1)
    return jnp.where(weights >= _each(sampling.min_p), scaled, -jnp.inf)


def _keep_best(scaled: jax.Array, weights: jax.Array, goal: jax.Array, on: jax.Array) -> jax.Array:
    """Where `on`, keeps the fewest best tokens whose weights reach `goal`; ties to the lower id."""

    def truncated() -> jax.Array:
        # No value is above 0, so the bits of its magnitude order them. Bisect for the last kept.
        distance = jax.lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)

        def nearer_than(edge: jax.Array) -> jax.Array:
            return jnp.where(distance < edge, weights, 0).sum(-1, keepdims=True)

        def refine(step: jax.Array, edge: jax.Array) -> jax.Array:
            trial = edge | (jnp.int32(1 << 30) >> step)
            return jnp.where(nearer_than(trial) < goal, trial, edge)

        edge = jax.lax.fori_loop(
            jnp.int32(0), jnp.int32(31), refine, jnp.zeros_like(distance[..., :1])
        )
        tied = distance == edge
        before = nearer_than(edge) + weights * (tied.cumsum(-1, dtype=jnp.float32) - 1)
        return jnp.where(~on | (distance < edge) | (tied & (before < goal)), scaled, -jnp.inf)

    return jax.lax.cond(on.any(), truncated, lambda: scaled)
