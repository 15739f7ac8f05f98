"""Heads that draft a level a step, each from the state of the step before: EAGLE-3 and MTP.

Slot t of such a head pairs the target's state at position t with token t + 1, and predicts token
t + 2. A draft has no target state, so the head's own last state stands in for it.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._nn.attention import AttentionMetadata
from specjax._nn.kv_cache import KvCache
from specjax._nn.linear import embed
from specjax._nn.rope import Rope
from specjax._protocols import Block, Context, Pass, Proposal, Setup
from specjax._util.indexing import take
from specjax._util.records import record, static
from specjax.drafters._head import Caches, Head, HeadState


@record
class _State(HeadState):
    _: dataclasses.KW_ONLY
    anchor: jax.Array  # float32 [B, H]: the head's state at the last committed slot


class _Frontier(NamedTuple):
    caches: Caches
    states: jax.Array  # float32 [B, width, H]
    visible: jax.Array  # bool [B, width, (depth - 1) * width]: each node's and its ancestors' slots


@record
class Stepwise(Head, abc.ABC):
    _: dataclasses.KW_ONLY
    token_norm: jax.Array

    @abc.abstractmethod
    def _encode_features(self, features: jax.Array, live: jax.Array) -> jax.Array:
        """The states [B, T, H] that the target's `features` [B, T, taps, H'] stand for."""

    @abc.abstractmethod
    def _layer_inputs(self, joined: jax.Array, states: jax.Array, live: jax.Array) -> tuple:
        """The first layer's input and residual. `joined` is the normed token and state."""

    def _step(
        self, states: jax.Array, tokens: jax.Array, live: jax.Array, caches: Caches, block: Block
    ) -> tuple[jax.Array, Caches]:
        """The states that follow `states` [B, T, H] and `tokens` [B, T]."""
        stack = self.stack
        embedded = stack.normed(embed(stack.embedding, tokens), self.token_norm)
        joined = jnp.concatenate([embedded, stack.normed(states, self.hidden_norm)], -1)
        x, residual = self._layer_inputs(joined, states, live)
        return stack.run(x, caches, block, residual)

    def init(self, setup: Setup) -> _State:
        caches = self._empty_caches(setup, (self.depth - 1) * self.width)
        anchor = jnp.zeros((setup.batch, self.stack.config.hidden_size), jnp.float32)
        return _State(caches, setup.implementation, anchor=anchor)

    def observe(self, state: _State, seen: Pass) -> _State:
        # The committed slots are redone from the target's states, over whatever drafts left there.
        block, features = self._gather_committed(seen)
        states = self._encode_features(features, block.valid)
        states, caches = self._step(states, block.tokens, block.valid, state.caches, block)
        last = _take_nodes(states, seen.count[:, None] - 1)[:, 0]
        anchor = jnp.where(seen.count[:, None] > 0, last, state.anchor)
        return dataclasses.replace(state, caches=caches, anchor=anchor)

    def propose(self, state: _State, context: Context) -> tuple[_State, Proposal]:
        start, width = (context.lengths - 1).clip(0), self.width
        slot = jnp.arange((self.depth - 1) * width, dtype=jnp.int32)

        def deepen(above: _Frontier, beam: ops.Beam, depth: jax.Array) -> tuple[Any, jax.Array]:
            # The beam renumbers its nodes, so a node's slot follows its index in the frontier.
            first, live = (depth - 1) * width, beam.frontier >= 0
            own = slot[None] == first + jnp.arange(width, dtype=jnp.int32)[:, None]
            visible = _take_nodes(above.visible, beam.origins) | own[None]
            states, levels = self._step(
                _take_nodes(above.states, beam.origins),
                take(beam.tokens, beam.frontier),
                live,
                tuple(_Level(cache, first, width) for cache in above.caches),
                _build_level_block(start, depth, live, visible),
            )
            caches = tuple(level.cache for level in levels)
            return _Frontier(caches, states, visible), self.stack.logits(states, live)

        root = _Frontier(
            state.caches,
            jnp.repeat(state.anchor[:, None], width, 1),
            jnp.zeros((len(start), width, len(slot)), bool),
        )
        logits = self.stack.logits(state.anchor, context.wanted)
        last, proposal = self._grow(state, context, logits, deepen, root)
        return dataclasses.replace(state, caches=last.caches), proposal


def _take_nodes(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, index.clip(0)[..., None], 1, mode="clip")


def _build_level_block(
    start: jax.Array, depth: jax.Array, live: jax.Array, visible: jax.Array
) -> Block:
    """A block of every level's slots, in which only the level at `depth` is not padding."""
    _, width, slots = visible.shape
    level = jnp.arange(slots, dtype=jnp.int32)[None] // width
    valid = jnp.tile(live, (1, slots // width)) & (level == depth - 1)
    visible = jnp.tile(visible, (1, slots // width, 1))
    visible = jnp.where(valid[..., None], visible, jnp.eye(slots, dtype=bool)[None])
    zeros = jnp.zeros(valid.shape, jnp.int32)
    return Block(zeros, start, start[:, None] + level, zeros - 1, valid, visible)


class _LevelMetadata(NamedTuple):
    valid: jax.Array  # bool [B, width]
    whole: AttentionMetadata


@record
class _Level:
    """A cache as one level sees it, so that a layer's matmuls run on `width` nodes and no more.

    Attention is shown every level's slots. Padding writes nothing, so the levels above stay put.
    """

    cache: KvCache
    first: jax.Array  # int32 []: the level's first slot, counted from the block's start
    width: int = static()

    @property
    def head_dim(self) -> int:
        return self.cache.head_dim

    def place(self, block: Block, rope: Rope) -> _LevelMetadata:
        return _LevelMetadata(self._slice_level(block.valid), self.cache.place(block, rope))

    def attend(
        self, layer: jax.Array, qkv: jax.Array, metadata: _LevelMetadata, **steps: Any
    ) -> tuple["_Level", jax.Array]:
        qkv = jnp.tile(qkv, (1, metadata.whole.valid.shape[1] // self.width, 1, 1))
        cache, attended = self.cache.attend(layer, qkv, metadata.whole, **steps)
        return dataclasses.replace(self, cache=cache), self._slice_level(attended)

    def _slice_level(self, nodes: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(nodes, self.first, self.width, 1)
