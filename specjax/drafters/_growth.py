"""Grows the likeliest tree under any source of logits, a level at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.dispatch import Implementation
from specjax._protocols import Context, Proposal
from specjax._sampling.draw import gumbel_top_k, log_probabilities
from specjax._sampling.noise import Noise
from specjax._sampling.ranking import top_k
from specjax._util.checks import INT32, MAX_NODES, static_int
from specjax._util.control_flow import while_or_repeat
from specjax._util.devices import on_gpu
from specjax._util.indexing import take
from specjax._util.records import record

Carry = TypeVar("Carry")

_MIN_CANDIDATES = 4  # when sampling, a token's chance is a softmax over at least this many


class Shaped(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def depth(self) -> int: ...
    @property
    def nodes(self) -> int: ...


class _PartialTree(NamedTuple):
    depth: jax.Array  # of the frontier
    beam: ops.Beam
    probs: jax.Array | None
    carry: Any


@record
class _DraftVocabularyNoise(Noise):
    """The target's noise, for a vocabulary whose token i is the target's `token_ids[i]`."""

    token_ids: jax.Array

    def gumbel(self, positions: jax.Array, tokens: jax.Array) -> jax.Array:
        return super().gumbel(positions, self.token_ids[tokens])


def parse_tree_shape(width: int, depth: int, nodes: int | None) -> tuple[int, int, int]:
    width = static_int("width", width, 1, MAX_NODES - 1)
    depth = static_int("depth", depth, 1, MAX_NODES - 1)
    nodes = 1 + width * depth if nodes is None else nodes
    return width, depth, static_int("nodes", nodes, 1, MAX_NODES)


def grow_tree(
    shape: Shaped,
    context: Context,
    logits: jax.Array,
    deepen: Callable[[Carry, ops.Beam, jax.Array], tuple[Carry, jax.Array]],
    carry: Carry,
    *,
    vocab_size: int,
    token_ids: jax.Array | None = None,
    max_context: int = INT32.max,
    implementation: Implementation,
) -> tuple[Carry, Proposal]:
    """Returns the last carry and the tree. A node's chance is the probability of its path.

    Args:
        logits: [B, D], after the root.
        deepen: maps the carry, the tree so far and its frontier's depth to the next carry and the
            logits after the frontier: [B, width, D], or [B, 1, D] if all its nodes share them.
        vocab_size: the target's, which is at least D.
        token_ids: int32 [D], distinct: each logit's id in the target. By default its index.
        max_context: the source can run no node at this position or later.
    """
    if context.wants_probs and shape.width > 1:
        raise ValueError(f"this rule verifies only chains, so width must be 1, got {shape.width}")
    noise = context.noise
    if noise is not None and token_ids is not None:
        noise = _DraftVocabularyNoise(noise.seeds, noise.sampling, token_ids)

    def grow(tree: _PartialTree, logits: jax.Array) -> _PartialTree:
        """Adds the children of the frontier, given its logits."""
        logits = logits.astype(jnp.float32)
        position = (context.lengths + tree.depth)[:, None]
        live = context.wanted[:, None] & (tree.beam.frontier[:, : logits.shape[1]] >= 0)
        live &= position <= max_context
        tokens, chances = _top_children(logits, shape.width, noise, position, live, implementation)
        if token_ids is not None:
            tokens = take(token_ids, tokens.ravel()).reshape(tokens.shape)
        size = len(logits), shape.width, tokens.shape[-1]
        beam = ops.grow_beam(tree.beam, *(jnp.broadcast_to(x, size) for x in (tokens, chances)))
        beam = beam._replace(frontier=jnp.where(position < max_context, beam.frontier, -1))
        probs = tree.probs
        if probs is not None and noise is not None:
            drawn_from = jnp.exp(log_probabilities(logits, noise.sampling))[:, 0]
            ids = slice(logits.shape[2]) if token_ids is None else token_ids
            probs = probs.at[:, tree.depth + 1, ids].set(drawn_from, mode="drop")
        return _PartialTree(tree.depth + 1, beam, probs, tree.carry)

    def next_level(tree: _PartialTree) -> _PartialTree:
        carry, logits = deepen(tree.carry, tree.beam, tree.depth)
        return grow(tree._replace(carry=carry), logits)

    beam = ops.start_beam(context.last(1)[:, 0], nodes=shape.nodes, width=shape.width)
    sampled_chain = context.wants_probs and noise is not None
    probs = jnp.zeros((*beam.tokens.shape, vocab_size), jnp.float32) if sampled_chain else None
    tree = grow(_PartialTree(jnp.int32(0), beam, probs, carry), logits[:, None])
    if shape.depth > 1:
        depth = (
            shape.depth if context._max_depth is None else context._max_depth.clip(max=shape.depth)
        )
        tree = while_or_repeat(
            lambda tree: (tree.depth < depth) & (tree.beam.frontier >= 0).any(),
            next_level,
            tree,
            gpu_turns=shape.depth - 1,
        )
    beam = tree.beam
    valid = beam.chances > 0
    return tree.carry, Proposal(beam.tokens, beam.parents, valid, beam.chances, tree.probs)


def _top_children(
    logits: jax.Array,
    width: int,
    noise: Noise | None,
    position: jax.Array,
    live: jax.Array,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """Tokens and probabilities [B, R, width]; a sampled request ranks with Gumbel noise."""
    count = min(width, logits.shape[-1])
    best, tokens = top_k(logits, count, live, implementation=implementation)
    normalizer = functools.partial(jax.nn.logsumexp, logits, -1, keepdims=True)
    # A drafter that has been dropped is still asked, and should cost next to nothing.
    unwanted = functools.partial(jnp.zeros_like, best[..., :1])
    probs = jnp.exp(
        best - (normalizer() if on_gpu() else jax.lax.cond(live.any(), normalizer, unwanted))
    )
    if noise is None:
        return tokens, probs
    sampled = live & (noise.sampling.temperature > 0)[:, None]

    def rank_with_noise() -> tuple[jax.Array, jax.Array]:
        positions = jnp.broadcast_to(position, live.shape)
        candidates = min(max(count, _MIN_CANDIDATES), logits.shape[-1])
        scores, drawn = gumbel_top_k(logits, candidates, noise, positions, sampled, implementation)
        chosen, shares = sampled[..., None], jax.nn.softmax(scores)[..., :count]
        return jnp.where(chosen, drawn[..., :count], tokens), jnp.where(chosen, shares, probs)

    if on_gpu():  # where a test at each level would wait for the host
        return rank_with_noise()
    return jax.lax.cond(sampled.any(), rank_with_noise, lambda: (tokens, probs))
