"""A Pallas kernel for the draw: temperature, top-k, top-p, min-p and the Gumbel noise.

Top-p's cutoff is never computed. The token that wins under the noise is the draw if the mass that
ranks before it is below p. If not, top-p removes it and all that rank after it, so the winner
among the rest is tried. Only the first try reads the whole row: a later one reads the few chunks
that hold a better token.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch, padded
from specjax._sampling.noise import Noise, hash_counter, token_uniform
from specjax._sampling.top_k_kernel import (
    NAN_KEY,
    NEG_INF_KEY,
    NO_KEY,
    Ranked,
    Row,
    load_logits,
    to_logits,
)
from specjax._util.indexing import ints

_MAX_WALK = 1024  # a larger top-k is found by bisection, whose time does not grow with k


class _Search(NamedTuple):
    """Where the search for a token that top-p keeps has got to."""

    bound: Ranked  # only tokens before this one are left; after the first turn, it is on trial
    goal: jax.Array  # p times the total mass, or -1 until the first turn has summed that
    done: jax.Array


def draw_token(row: Row, noise: Noise, b: jax.Array, position: jax.Array) -> jax.Array:
    """Request b's token at `position`, or -1 for invalid logits. `noise` holds refs."""
    maxima, any_finite = row.scan()
    peak = maxima.max()
    return jax.lax.cond(
        any_finite & (peak != NAN_KEY),
        lambda: _sample(row, maxima, to_logits(peak), noise, b, position),
        lambda: jnp.int32(-1),
    )


def _sample(
    row: Row, maxima: jax.Array, peak: jax.Array, noise: Noise, b: jax.Array, position: jax.Array
) -> jax.Array:
    options = noise.sampling
    is_greedy, top_p, min_p = options.temperature[b] == 0, options.top_p[b], options.min_p[b]
    temperature = lanes.where(is_greedy, 1.0, options.temperature[b])
    hashes = hash_counter(noise.seeds[b, 0], noise.seeds[b, 1], position)

    def race(bound: Ranked) -> tuple[jax.Array, Ranked]:
        """The mass of the tokens before `bound`, and their winner, whose id is -1 if none."""

        def enter(index: jax.Array, carry: Any) -> Any:
            (mass, best, winner), chunk = carry, row.chunk(index)
            logits = to_logits(chunk.key)
            scaled = lanes.where(logits == peak, 0.0, (logits - peak) / temperature)
            weights = lanes.where(chunk.precedes(bound), jnp.exp(scaled), 0.0)
            # This is exp(scaled + Gumbel noise), which has the same argmax and saves a logarithm.
            scores = weights / _exponential(token_uniform(*hashes, chunk.id))
            scores = lanes.where(weights >= min_p, scores, 0.0)
            score = scores.max()
            token = lanes.where(scores == score, chunk.id, row.size).min()
            leader = Ranked(lanes.where(chunk.id == token, chunk.key, NO_KEY).max(), token)
            winner = _select(score > best, leader, winner)
            return mass + weights.sum(), jnp.maximum(best, score), winner

        start = jnp.float32(0), jnp.float32(0), Ranked(jnp.int32(NO_KEY), jnp.int32(-1))
        mass, _, winner = lanes.each(maxima >= bound.key, enter, start)
        return mass, winner

    def narrow(search: _Search) -> _Search:
        mass, winner = race(search.bound)
        is_first = search.goal < 0
        kept = ~is_first & ((mass < search.goal) | (winner.id < 0))
        goal = lanes.where(is_first, top_p * mass, search.goal)
        return _Search(
            _select(kept, search.bound, winner), goal, kept | (top_p == 1) | (winner.id < 0)
        )

    bound = _top_k_bound(row, maxima, lanes.where(is_greedy, jnp.int32(1), options.top_k[b]))
    start = _Search(bound, jnp.float32(-1), jnp.bool(False))
    return jax.lax.while_loop(lambda search: ~search.done, narrow, start).bound.id


def _top_k_bound(row: Row, maxima: jax.Array, k: jax.Array) -> Ranked:
    """The bound that the k best tokens precede; if top-k is off, all tokens above -inf."""
    on = (k > 0) & (k < row.size)
    last = row.walk(maxima, lanes.where(on & (k <= _MAX_WALK), k, 0))
    bound = _select(on, Ranked(last.key, last.id + 1), Ranked(jnp.int32(NEG_INF_KEY), jnp.int32(0)))
    if row.size <= _MAX_WALK:
        return bound
    return jax.lax.cond(on & (k > _MAX_WALK), lambda: _bisect(row, k), lambda: bound)


def _bisect(row: Row, k: jax.Array) -> Ranked:
    """The last bound that at most k tokens precede: its key bit by bit, and then its id."""
    id_bits = row.size.bit_length()

    def refine(step: jax.Array, bound: Ranked) -> Ranked:
        in_key = step < 32
        bit = jnp.int32(1) << lanes.where(in_key, 31 - step, 31 + id_bits - step)
        trial = _select(
            in_key, Ranked(bound.key ^ bit, bound.id), Ranked(bound.key, bound.id | bit)
        )
        before = lanes.loop(
            row.chunks, lambda i, n: n + lanes.count(row.chunk(i).precedes(trial)), jnp.int32(0)
        )
        return _select(before <= k, trial, bound)

    return lanes.loop(32 + id_bits, refine, Ranked(jnp.int32(NAN_KEY), jnp.int32(0)))


def _select(flag: jax.Array, if_true: Ranked, if_false: Ranked) -> Ranked:
    return jax.tree.map(functools.partial(lanes.where, flag), if_true, if_false)


def _exponential(uniform: jax.Array) -> jax.Array:
    """`-log1p(-uniform)`. Mosaic has no `log1p`, so small values take its series."""
    series = uniform * (1 / 8)
    for power in range(7, 0, -1):
        series = uniform * (1 / power + series)
    return lanes.where(uniform < 1 / 8, series, -jnp.log(1 - uniform))


@jax.jit
def draw(logits: jax.Array, noise: Noise, positions: jax.Array, live: jax.Array) -> jax.Array:
    """A program for each row of `logits` [B, R, V]."""
    batch, rows, vocab_size = logits.shape

    def draw(
        program: jax.Array, logits: Ref, noise: Ref, positions: Ref, live: Ref, tokens: Ref
    ) -> None:
        b, r = lanes.divide(program, rows)
        row = Row(logits.shape[2], functools.partial(load_logits, logits.at[b, r]))
        tokens[b, r] = jax.lax.cond(
            live[b, r], lambda: draw_token(row, noise, b, positions[b, r]), lambda: jnp.int32(-1)
        )

    logits = padded(logits, -jnp.inf) if vocab_size < LANES else logits
    return launch(draw, batch * rows, (logits, noise, positions, live), (ints(batch, rows),))[0]
