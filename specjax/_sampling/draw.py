"""Temperature, top-k, top-p and min-p, and the draw itself, without sorting the vocabulary."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._sampling import draw_kernel
from specjax._sampling.noise import Noise
from specjax._sampling.options import Sampling
from specjax._sampling.ranking import argmax, top_k
from specjax._util.indexing import take

_PREFILTER_SIZE = 64  # top-k, top-p and min-p nearly always keep fewer tokens than this


def draw(
    logits: jax.Array,
    noise: Noise,
    positions: jax.Array,
    live: jax.Array,
    implementation: Implementation,
) -> jax.Array:
    """Samples a token [B, R] from `logits` [B, R, V] where `live`; -1 for invalid logits.

    `positions` [B, R] are those that the drawn tokens will have.
    """
    if implementation == "pallas":
        check_implementation(implementation)
        return draw_kernel.draw(logits, noise, positions, live)
    greedy = argmax(logits, live, implementation=implementation)
    sampled = (greedy >= 0) & (noise.sampling.temperature > 0)[:, None]

    def sample() -> jax.Array:
        _, best = gumbel_top_k(logits, 1, noise, positions, sampled, implementation)
        return jnp.where(sampled, best[..., 0], greedy)

    return jax.lax.cond(sampled.any(), sample, lambda: greedy)


def gumbel_top_k(
    logits: jax.Array,
    count: int,
    noise: Noise,
    positions: jax.Array,
    live: jax.Array,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """The scores and ids [B, R, count] of the top tokens with Gumbel noise added.

    The first is the sampled token. Only the `_PREFILTER_SIZE` likeliest tokens are considered,
    unless top-k, top-p and min-p keep more than those.
    """
    best_of = functools.partial(top_k, implementation=implementation)
    sampling, vocab_size = noise.sampling, logits.shape[-1]
    top, ids = best_of(logits, min(max(_PREFILTER_SIZE, count), vocab_size), live)
    peak = top[..., :1]
    top, scaled = _scale_logits(top, peak, sampling), _scale_logits(logits, peak, sampling)
    kept, complete = _filter_top(top, jnp.exp(scaled).sum(-1, keepdims=True), sampling)
    noisy = jnp.where(kept, top + noise.gumbel(positions, ids), -jnp.inf)
    scores, places = best_of(noisy, count, live)
    from_top, needs_all = (scores, take(ids, places)), live & ~complete

    def from_all() -> tuple[jax.Array, jax.Array]:
        every = jnp.arange(vocab_size, dtype=jnp.int32)[None, None]
        truncated = _filter_all(_scale_logits(logits, peak, sampling), sampling)
        best = best_of(truncated + noise.gumbel(positions, every), count, needs_all)
        return jax.tree.map(functools.partial(jnp.where, needs_all[..., None]), best, from_top)

    return jax.lax.cond(needs_all.any(), from_all, lambda: from_top)


def log_probabilities(logits: jax.Array, sampling: Sampling | None) -> jax.Array:
    """float32 [B, R, V]: the distribution that `draw` follows; all NaN for invalid logits."""
    greedy = argmax(logits, jnp.ones(logits.shape[:2], bool), implementation="xla")[..., None]
    kept = jnp.where(jnp.arange(logits.shape[-1])[None, None] == greedy, jnp.float32(0), -jnp.inf)
    if sampling is not None:
        truncated = _filter_all(_scale_logits(logits, take(logits, greedy), sampling), sampling)
        kept = jnp.where(_per_request(sampling.temperature) > 0, truncated, kept)
    return jnp.where(greedy >= 0, jax.nn.log_softmax(kept), jnp.nan)


def _per_request(option: jax.Array) -> jax.Array:
    return option[:, None, None]


def _scale_logits(logits: jax.Array, peak: jax.Array, sampling: Sampling) -> jax.Array:
    """(logits - peak) / temperature, which overflows neither at +inf nor at a tiny temperature."""
    temperature = _per_request(sampling.temperature)
    return jnp.where(
        logits == peak, 0, (logits - peak) / jnp.where(temperature > 0, temperature, 1)
    )


def _filter_top(
    top: jax.Array, total: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    """Which of the `top` tokens pass the filters, and whether all other tokens surely fail."""
    k, p, size = _per_request(sampling.top_k), _per_request(sampling.top_p), top.shape[-1]
    weights, k_in_top = jnp.exp(top), (k > 0) & (k <= size)
    kept = ~k_in_top | (jnp.arange(size)[None, None] < k)
    total = jnp.where(k_in_top, jnp.where(kept, weights, 0).sum(-1, keepdims=True), total)
    kept &= (p == 1) | (weights.cumsum(-1) - weights < p * total)
    kept &= (weights >= _per_request(sampling.min_p)) & (top > -jnp.inf)
    total_known = (k <= size) | (p == 1)
    return kept, ((k_in_top | ~kept[..., -1:]) & total_known)[..., 0]


def _filter_all(scaled: jax.Array, sampling: Sampling) -> jax.Array:
    """Sets to -inf every token that top-k, top-p or min-p removes."""
    k, p = _per_request(sampling.top_k), _per_request(sampling.top_p)
    scaled = _keep_best(scaled, jnp.ones_like(scaled), k.astype(jnp.float32), k > 0)
    weights = jnp.exp(scaled)
    scaled = _keep_best(scaled, weights, p * weights.sum(-1, keepdims=True), p < 1)
    return jnp.where(weights >= _per_request(sampling.min_p), scaled, -jnp.inf)


def _keep_best(scaled: jax.Array, weights: jax.Array, goal: jax.Array, on: jax.Array) -> jax.Array:
    """Where `on`, keeps the fewest best tokens whose weights reach `goal`; ties to the lower id."""

    def truncated() -> jax.Array:
        # No value is above 0, so the bits of its magnitude order them.
        distance = jax.lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)
        edge = jax.lax.platform_dependent(
            distance, weights, goal, cpu=_edge_by_bisection, default=_edge_by_radix_select
        )
        tied, nearer = distance == edge, _weight_below(edge, distance, weights)
        before = nearer + weights * (tied.cumsum(-1, dtype=jnp.float32) - 1)
        return jnp.where(~on | (distance < edge) | (tied & (before < goal)), scaled, -jnp.inf)

    return jax.lax.cond(on.any(), truncated, lambda: scaled)


def _weight_below(edge: jax.Array, distance: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(distance < edge, weights, 0).sum(-1, keepdims=True)


def _edge_by_bisection(distance: jax.Array, weights: jax.Array, goal: jax.Array) -> jax.Array:
    """int32 [B, R, 1]: the largest edge with less than `goal` of the weight below it."""

    def refine(step: jax.Array, edge: jax.Array) -> jax.Array:
        trial = edge | (jnp.int32(1 << 30) >> step)
        return jnp.where(_weight_below(trial, distance, weights) < goal, trial, edge)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(31), refine, jnp.zeros_like(distance[..., :1]))


def _edge_by_radix_select(distance: jax.Array, weights: jax.Array, goal: jax.Array) -> jax.Array:
    """The same edge, four bits at a time. A loop would keep it out of a GPU's CUDA graph."""
    edge = jnp.zeros_like(distance[..., :1])
    for shift in range(28, -1, -4):
        digits = np.arange(1, 8 if shift == 28 else 16, dtype=np.int32)  # the sign bit stays 0
        trials = edge | (digits << shift)[None, None]
        below = _weight_below(trials[..., None], distance[:, :, None], weights[:, :, None])[..., 0]
        edge = jnp.where(below < goal, trials, edge).max(-1, keepdims=True)
    return edge
