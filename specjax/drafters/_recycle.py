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
from specjax.drafters._chances import chances, gather_evidence
from specjax.drafters._successors import RECYCLED, SUCCESSORS, TOKEN_BITS, WINDOW

_WIDTH = 6  # nodes expanded at each depth
_CHILDREN = 10  # candidate children of each expanded node
_GPU_DEPTH = 8  # a GPU grows every tree by so many levels, where a CPU goes on while any grows
_ISOLATED_ENTRIES = 65_521  # the table's size where each request has its own
_WARM_UP_ROWS = 128


@record
class _Memory:
    table: jax.Array
    requests: jax.Array  # int32 []: how many requests it has seen


@record
class _State:
    tables: _Memory
    request: jax.Array  # int32 [B]: a serial number, which keys the request's own entries
    implementation: Implementation = static()
    isolated: bool = static()

    @property
    def memory(self) -> _Memory | None:
        return None if self.isolated else self.tables


@record
class Recycle:
    """Drafts the likeliest tree from two sources that cost no model pass.

    One is what followed the same suffix earlier in the request. The other is what the target
    predicted after the same few tokens, at any prompt position or tree node, rejected ones too
    (Token Recycling, Luo et al., arXiv 2408.08696). Pass `result.memory` to the next call to keep
    those predictions.

    Attributes:
        nodes: the tree's size, the root included.
    """

    nodes: int = static(28)

    _can_spare_prompt_logits = True
    _separable_rows = True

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
            memory = _Memory(jnp.zeros(shape, jnp.int32), jnp.int32(0))
        if not isinstance(memory, _Memory):
            raise TypeError(
                f"memory must be a Recycle's result.memory, got {type(memory).__name__}"
            )
        Arguments().shape("memory", memory.table.shape, " ".join(map(str, shape)))
        request = jnp.zeros(setup.batch, jnp.int32)
        return _State(memory, request, setup.implementation, setup.isolated)

    def observe(self, state: _State, seen: Pass) -> _State:
        block, memory = seen.block, state.tables
        request, requests = state.request, memory.requests
        if seen.prompt:
            fresh = (block.start == 0) & (seen.count > 0)
            number = 1 if state.isolated else requests + fresh.cumsum(dtype=jnp.int32)
            request = jnp.where(fresh, number, request)
            requests += fresh.sum(dtype=jnp.int32)
        windows = context_windows(block, seen.text)
        old = _successors.look_up(memory.table, windows, block.positions, request)
        updates = _table_updates(seen, state.implementation)
        table = _successors.update_entries(memory.table, old, *updates)
        return dataclasses.replace(state, tables=_Memory(table, requests), request=request)

    def propose(self, state: _State, context: Context) -> tuple[_State, Proposal]:
        noise = None if context.wants_probs else context.noise

        def deepen(
            carry: tuple[ops.Beam, jax.Array, jax.Array],
        ) -> tuple[ops.Beam, jax.Array, jax.Array]:
            beam, windows, positions = carry
            entries = _successors.look_up(state.tables.table, windows, positions, state.request)
            evidence = gather_evidence(entries, noise, positions, state.implementation)
            live = beam.frontier >= 0
            probs, best = top_k(
                chances(evidence), _CHILDREN, live, implementation=state.implementation
            )
            beam = ops.grow_beam(beam, take(evidence.tokens, best), probs)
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


@jax.jit
@per_shard(shared=("return",))
def _warm_up(drafter: Recycle, target: Target, setup: Setup, tokens: int) -> _Memory:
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


def _top_predictions(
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


def _table_updates(
    seen: Pass, implementation: Implementation
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What each node adds to each source: tokens and probabilities [B, T, S, K], and priority."""
    valid = seen.block.valid
    predicted, probs = _top_predictions(seen.output.logits, valid, implementation)
    node = jnp.arange(valid.shape[1], dtype=jnp.int32)[None]
    on_path = seen.path[:, None] == node[..., None]
    followed = jnp.where(on_path, seen.tokens[:, None], -1).max(-1, keepdims=True)
    certain = (followed >= 0) & (jnp.arange(SUCCESSORS)[None, None] == 0)
    recycled = RECYCLED[None, None, :, None]
    return (
        jnp.where(recycled, predicted[:, :, None], followed[:, :, None]).clip(0),
        jnp.where(recycled, probs[:, :, None], certain[:, :, None].astype(jnp.float32)),
        # Among nodes with the same key the last accepted wins, or else the likeliest rejected.
        node.size + jnp.where(followed[..., 0] >= 0, node + 1, -node),
    )
