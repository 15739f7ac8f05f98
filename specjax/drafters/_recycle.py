"""Drafts from the request's own text and from logits that the target has already computed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _targets, ops
from specjax._backends.dispatch import Implementation
from specjax._protocols import Block, Context, Pass, Proposal, Setup, Target, text_at
from specjax._sampling.ranking import top_k
from specjax._sharding.mesh import per_shard
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.control_flow import while_or_repeat
from specjax._util.indexing import take
from specjax._util.records import record, static
from specjax.drafters import _successors
from specjax.drafters._chances import Contexts, likeliest_successors
from specjax.drafters._successors import SUCCESSORS, TOKEN_BITS, WINDOW

_WIDTH = 6  # nodes expanded at each depth
_CHILDREN = 10  # candidate children of each expanded node
_GPU_DEPTH = 8  # a GPU grows every tree by so many levels, where a CPU goes on while any grows
_ISOLATED_ENTRIES = 65_521  # the table's size where each request has its own
_WARM_UP_ROWS = 128


@record
class Memory:
    table: jax.Array
    requests: jax.Array  # int32 []: how many requests it has seen


@record
class _State:
    tables: Memory
    request: jax.Array  # int32 [B]: a serial number, which keys the request's own entries
    implementation: Implementation = static()
    isolated: bool = static()

    @property
    def memory(self) -> Memory | None:
        return None if self.isolated else self.tables


@record
class Recycle:
    """Drafts the likeliest tree from two sources that cost no model pass.

    One is what followed the same suffix earlier in the request. The other is what the target
    predicted after the same few tokens, at any node whose logits it computed, rejected ones too
    (Token Recycling, Luo et al., arXiv 2408.08696). Pass `result.memory` to the next call to keep
    those predictions.

    Attributes:
        nodes: the tree's size, the root included.
    """

    nodes: int = static(28)

    _can_spare_prompt_logits = True
    _ignores_padding = True
    _separable_rows = True
    _skips_prefixes = True

    def __post_init__(self) -> None:
        static_int("nodes", self.nodes, 1, MAX_NODES)

    def warm_up(self, target: Target, *, limit: int | None = None) -> Any:
        """A `memory` that holds what the target predicts after each id below `limit`.

        By default that is every id. It costs what a prompt of so many tokens would.
        """
        _targets.require_target("target", target)
        vocab_size = _targets.vocab_size(target)
        tokens = vocab_size if limit is None else static_int("limit", limit, 1, vocab_size)
        return _warm_up(self, target, Setup(_WARM_UP_ROWS, 1, vocab_size, 1, None), tokens)

    def init(self, setup: Setup) -> _State:
        static_int("the vocabulary's size, for Recycle,", setup.vocab_size, 1, 1 << TOKEN_BITS)
        memory, shape = setup.memory, _successors.SHAPE
        if setup.isolated:
            memory, shape = None, (setup.batch, _ISOLATED_ENTRIES, shape[2])
        if memory is None:
            memory = Memory(jnp.zeros(shape, jnp.int32), jnp.int32(0))
        if not isinstance(memory, Memory):
            raise TypeError(
                f"memory must be a Recycle's result.memory, got {type(memory).__name__}"
            )
        Arguments().shape("memory", memory.table.shape, " ".join(map(str, shape)))
        request = jnp.zeros(setup.batch, jnp.int32)
        return _State(memory, request, setup.implementation, setup.isolated)

    def observe(self, state: _State, seen: Pass) -> _State:
        predictions = top_predictions(seen.output.logits, seen.block.valid, state.implementation)
        return learn(state, seen, *predictions)

    _observe_text = observe

    def propose(self, state: _State, context: Context) -> tuple[_State, Proposal]:
        noise = None if context.wants_probs else context.noise

        def deepen(
            carry: tuple[ops.Beam, jax.Array, jax.Array],
        ) -> tuple[ops.Beam, jax.Array, jax.Array]:
            beam, windows, positions = carry
            contexts, live = (
                Contexts.of(windows, positions, state.request, noise),
                beam.frontier >= 0,
            )
            children = likeliest_successors(
                state.tables.table, contexts, live, _CHILDREN, state.implementation
            )
            beam = ops.grow_beam(beam, *children)
            if context._min_chance is not None:  # no child is likelier than its parent
                pays = take(beam.chances, beam.frontier) > context._min_chance[:, None]
                beam = beam._replace(frontier=jnp.where(pays, beam.frontier, -1))
            older = jnp.take_along_axis(windows[..., :-1], beam.origins[..., None], 1, mode="clip")
            newest = take(beam.tokens, beam.frontier)[..., None]
            return beam, jnp.concatenate([newest, older], -1), positions + 1

        window = context.last(WINDOW)[:, ::-1]
        beam = ops.start_beam(window[:, 0], nodes=self.nodes, width=_WIDTH)
        beam = beam._replace(frontier=jnp.where(context.wanted[:, None], beam.frontier, -1))
        beam, _, _ = while_or_repeat(
            lambda carry: (carry[0].frontier >= 0).any(),
            deepen,
            (
                beam,
                window[:, None].repeat(_WIDTH, 1),
                (context.lengths[:, None] - 1).repeat(_WIDTH, 1),
            ),
            gpu_turns=min(_GPU_DEPTH, self.nodes - 1),
        )
        return state, Proposal(beam.tokens, beam.parents, beam.chances > 0, beam.chances)


def learn(state: _State, seen: Pass, predicted: jax.Array, probs: jax.Array) -> _State:
    """Adds a pass to the tables: the text that followed its nodes, and their `top_predictions`."""
    block, memory = seen.block, state.tables
    request, requests = state.request, memory.requests
    if seen.prompt:
        fresh = (block.start == 0) & (seen.count > 0)
        number = 1 if state.isolated else requests + fresh.cumsum(dtype=jnp.int32)
        request = jnp.where(fresh, number, request)
        requests += fresh.sum(dtype=jnp.int32)
    node = jnp.arange(block.valid.shape[1], dtype=jnp.int32)[None, :, None]
    followed = jnp.where(seen.path[:, None] == node, seen.tokens[:, None], -1).max(-1)
    windows = context_windows(block, seen.text)
    keys = _successors.context_keys(windows, block.positions, request, learning=True)
    observed = _successors.Observations(followed, predicted, probs)
    table = _successors.update_entries(memory.table, keys, observed, state.implementation)
    return dataclasses.replace(state, tables=Memory(table, requests), request=request)


@jax.jit
@per_shard(shared=("return",))
def _warm_up(drafter: Recycle, target: Target, setup: Setup, tokens: int) -> Memory:
    """Runs the target on each token id as a one-token prompt, and records its predictions."""
    rows = _WARM_UP_ROWS
    zeros = jnp.zeros(rows, jnp.int32)
    # A small page pool may allocate only some rows, so each chunk uses just those.
    cache, allocated = _targets.reserve(target, target.init_cache(rows, 1), zeros + 1)
    ranks = jnp.cumsum(allocated, dtype=jnp.int32)
    per_chunk = ranks[-1].clip(1)

    def learn(chunk: jax.Array, carry: tuple[_State, Any]) -> tuple[_State, Any]:
        state, cache = carry
        ids = (chunk * per_chunk + ranks - 1)[:, None]
        block = _targets.chain(ids, zeros, (allocated & (ids[:, 0] < tokens)).astype(jnp.int32))
        output, cache = _targets.forward(target, cache, block)
        nothing = jnp.full_like(ids, -1)
        cache = _targets.commit(target, cache, block, nothing, zeros)
        return drafter.observe(
            state, Pass(block, output, nothing, zeros, nothing, ids, True)
        ), cache

    start, chunks = (drafter.init(setup), cache), jnp.int32(-(-tokens // per_chunk))
    return jax.lax.fori_loop(jnp.int32(0), chunks, learn, start)[0].tables


def context_windows(block: Block, text: jax.Array) -> jax.Array:
    """int32 [B, T, WINDOW]: each node's token, its ancestors', then the text's; newest first."""
    # Put the committed text before the tree as a chain, so that one walk up covers both.
    tokens = jnp.concatenate([text_at(text, block.start - WINDOW, WINDOW), block.tokens], 1)
    chain = jnp.broadcast_to(jnp.arange(-1, WINDOW - 1, dtype=jnp.int32), (len(tokens), WINDOW))
    parents = jnp.concatenate([chain, block.parents + WINDOW], 1)
    columns, node = [block.tokens], block.parents + WINDOW
    for _ in range(WINDOW - 1):
        columns.append(take(tokens, node))
        node = take(parents, node)
    return jnp.stack(columns, -1)


def top_predictions(
    logits: jax.Array | None, valid: jax.Array, implementation: Implementation
) -> tuple[jax.Array, jax.Array]:
    """The target's best tokens [B, T, K] after each node, and their shares of the probability."""
    if logits is None:
        nothing = jnp.zeros((*valid.shape, SUCCESSORS), jnp.int32)
        return nothing, nothing.astype(jnp.float32)
    known = min(SUCCESSORS, logits.shape[-1])
    best, predicted = top_k(logits, known, valid, implementation=implementation)
    probs = jax.nn.softmax(best)
    spare = (0, 0), (0, 0), (0, SUCCESSORS - known)
    return jnp.pad(predicted, spare), jnp.pad(jnp.where(probs > 0, probs, 0), spare)
