"""A smaller model as the drafter."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax import _targets, ops
from specjax._protocols import (
    Block,
    Context,
    Pass,
    Proposal,
    Setup,
    Target,
    text_at,
)
from specjax._record import record, static
from specjax._sampling.draw import contenders, log_probabilities
from specjax._sampling.noise import Noise
from specjax.ops._checks import MAX_NODES, static_int
from specjax.ops._dispatch import Implementation
from specjax.ops._indexing import within
from specjax.ops._ranking import top_k


@record
class _State:
    cache: Any  # holds the text but for the pending token, like the target's
    logits: jax.Array  # float32 [B, V'], after the pending token, for the ids that both models have
    vocab_size: int = static()  # the draft model's
    target_vocab_size: int = static()
    implementation: Implementation = static()


class _Growing(NamedTuple):
    depth: jax.Array  # of the frontier
    beam: ops.Beam
    probs: jax.Array | None
    cache: Any


@jax.tree_util.register_pytree_node_class
class DraftModel:
    """Drafts the likeliest tree under another model, in `depth` passes of that model a round.

    Args:
        model: any `Target` whose ids mean what the target's do. Its vocabulary may be larger or
            smaller. Past its own context it drafts nothing.
        width: how many nodes are expanded at each depth, and how many children each is offered.
        depth: the most drafts on one path.
        nodes: the tree's size, the root included. By default `1 + width * depth`.
    """

    reads_prompt_logits = False

    def __init__(
        self, model: Target, *, width: int = 1, depth: int = 4, nodes: int | None = None
    ) -> None:
        _targets.check_target("model", model)
        self.model = model
        self.width = static_int("width", width, 1, MAX_NODES - 1)
        self.depth = static_int("depth", depth, 1, MAX_NODES - 1)
        self.nodes = static_int(
            "nodes", 1 + width * depth if nodes is None else nodes, 1, MAX_NODES
        )
        if width > 1 and getattr(model, "chains_only", False):
            raise ValueError(f"width must be 1 for a model that takes only chains, got {width}")
        if depth > 1 and self.nodes > (widest := _targets.limit(model, "max_block")):
            raise ValueError(
                f"nodes must be at most the model's max_block, {widest}, got {self.nodes}"
            )

    def tree_flatten(self) -> tuple[tuple[Target], tuple[int, int, int]]:
        return (self.model,), (self.width, self.depth, self.nodes)

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, int, int], children: tuple[Target]) -> "DraftModel":
        drafter = object.__new__(cls)
        (drafter.model,), (drafter.width, drafter.depth, drafter.nodes) = children, shape
        return drafter

    def init(self, setup: Setup) -> _State:
        vocab_size = _targets.vocab_size(self.model)
        held = min(setup.capacity, _targets.limit(self.model, "max_context"))
        cache = self.model.init_cache(setup.batch, held + max(setup.max_block + 1, self.nodes))
        logits = jnp.zeros((setup.batch, min(vocab_size, setup.vocab_size)), jnp.float32)
        return _State(cache, logits, vocab_size, setup.vocab_size, setup.implementation)

    def observe(self, state: _State, seen: Pass) -> _State:
        """Commits what the target did, and runs the new pending token in the same pass."""
        last = _targets.limit(self.model, "max_context") - 1
        end = (seen.block.start + seen.count).clip(max=last)
        needed = seen.path.shape[1] + 1
        width = min(needed, _targets.limit(self.model, "max_block"))

        def feed(chunk: jax.Array, state: _State) -> _State:
            first = seen.block.start + chunk.astype(jnp.int32) * width
            count = jnp.where(seen.count > 0, end + 1 - first, 0).clip(0, width)
            start = jnp.minimum(first, end)
            block = _targets.chain(_known(state, text_at(seen.text, start, width)), start, count)
            logits, _, cache = _targets.forward_at(
                self.model, state.cache, block, count[:, None] - 1
            )
            path = jnp.where(block.valid, block.depths, -1)
            cache = self.model.commit(cache, block, path, jnp.minimum(count, end - start))
            logits = logits[:, 0, : state.logits.shape[1]].astype(jnp.float32)
            logits = jnp.where(count[:, None] > 0, logits, state.logits)
            return dataclasses.replace(state, cache=cache, logits=logits)

        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-needed // width)), feed, state)

    def propose(self, state: _State, context: Context) -> tuple[_State, Proposal]:
        positions = _targets.limit(self.model, "max_context")
        start = (context.lengths - 1).clip(0, positions - 1)

        sampled_chain = context.wants_probs and context.noise is not None
        if context.wants_probs and self.width > 1:
            raise ValueError(f"this rule judges chains, so width must be 1, got {self.width}")

        def grow(tree: _Growing, logits: jax.Array) -> _Growing:
            """Adds the children of the frontier, given its logits."""
            logits = logits[..., : state.logits.shape[1]].astype(jnp.float32)
            position = (context.lengths + tree.depth)[:, None]
            live = context.wanted[:, None] & (tree.beam.frontier[:, : logits.shape[1]] >= 0)
            live &= position <= positions
            children = _children(logits, self.width, context.noise, position, live, state)
            shape = len(logits), self.width, children[0].shape[-1]
            beam = ops.grow_beam(tree.beam, *(jnp.broadcast_to(x, shape) for x in children))
            beam = beam._replace(frontier=jnp.where(position < positions, beam.frontier, -1))
            probs = tree.probs
            if probs is not None and context.noise is not None:
                drawn_from = jnp.exp(log_probabilities(logits, context.noise.sampling))[:, 0]
                probs = probs.at[:, tree.depth + 1, : logits.shape[2]].set(drawn_from, mode="drop")
            return _Growing(tree.depth + 1, beam, probs, tree.cache)

        def deepen(tree: _Growing) -> _Growing:
            block = _frontier_block(state, tree.beam, start)
            logits, _, cache = _targets.forward_at(
                self.model, tree.cache, block, tree.beam.frontier
            )
            cache = self.model.commit(cache, block, block.parents[:, :1], jnp.zeros_like(start))
            return grow(tree._replace(cache=cache), logits)

        beam = ops.start_beam(context.last(1)[:, 0], nodes=self.nodes, width=self.width)
        shape = *beam.tokens.shape, state.target_vocab_size
        probs = jnp.zeros(shape, jnp.float32) if sampled_chain else None
        tree = grow(_Growing(jnp.int32(0), beam, probs, state.cache), state.logits[:, None])
        if self.depth > 1:
            tree = jax.lax.while_loop(
                lambda tree: (tree.depth < self.depth) & (tree.beam.frontier >= 0).any(),
                deepen,
                tree,
            )
        # The draft's probabilities rank its nodes well, but understate how often they are accepted.
        beam = tree.beam
        proposal = Proposal(beam.tokens, beam.parents, beam.chances > 0, probs=tree.probs)
        return dataclasses.replace(state, cache=tree.cache), proposal


def _children(
    logits: jax.Array,
    width: int,
    noise: Noise | None,
    position: jax.Array,
    live: jax.Array,
    state: _State,
) -> tuple[jax.Array, jax.Array]:
    """Tokens and probabilities [B, R, width]; for a sampled request, ranked under the noise."""
    count = min(width, logits.shape[-1])
    best, tokens = top_k(logits, count, live, implementation=state.implementation)
    probs = jnp.exp(best - jax.nn.logsumexp(logits, -1, keepdims=True))
    if noise is None:
        return tokens, probs
    sampled = live & (noise.sampling.temperature > 0)[:, None]

    def under_noise() -> tuple[jax.Array, jax.Array]:
        positions = jnp.broadcast_to(position, live.shape)
        scores, drawn = contenders(logits, count, noise, positions, sampled, state.implementation)
        chosen = sampled[..., None]
        return jnp.where(chosen, drawn, tokens), jnp.where(chosen, jax.nn.softmax(scores), probs)

    return jax.lax.cond(sampled.any(), under_noise, lambda: (tokens, probs))


def _known(state: _State, tokens: jax.Array) -> jax.Array:
    return jnp.where(within(tokens, state.vocab_size), tokens, 0)


def _frontier_block(state: _State, beam: ops.Beam, start: jax.Array) -> Block:
    """The frontier and its ancestors: a model that keeps nothing between levels must rerun them."""
    tree = ops.build_tree(beam.parents, implementation=state.implementation)
    in_frontier = (beam.frontier[..., None] == jnp.arange(tree.valid.shape[1])[None, None]).any(1)
    needed = (tree.visible & in_frontier[..., None]).any(1)
    tokens = _known(state, beam.tokens)
    return Block.from_tree(tokens, beam.parents, start, needed, implementation=state.implementation)
