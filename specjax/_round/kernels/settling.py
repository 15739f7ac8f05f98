"""From logits to text, in two kernels: one chooses the tokens, and one does all the rest."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import launch
from specjax._protocols import Block
from specjax._round import append as _emit
from specjax._round.append import Verdict, endings, finish_requests, tokens_left
from specjax._round.kernels.views import fields, one_request, pace_scalars, with_scalars
from specjax._round.logits import NodeLogits
from specjax._round.rules import SameTokens
from specjax._sampling import argmax_kernel
from specjax._state.state import State
from specjax._state.tree_budget import TreeBudget
from specjax._util.indexing import ints
from specjax.ops._pallas import verify

_UPDATED = "status", "text", "drafted", "lengths", "committed", "rounds", "proposed"


def settle(ballot: NodeLogits, tree: Block) -> tuple[State, Verdict]:
    """`_emit.settle`. Only the default rule is fused: the others run operation by operation."""
    if not isinstance(ballot.state.rule, SameTokens):
        return _emit.settle(ballot, tree)
    chosen = _best_tokens(ballot.logits, tree.valid) if ballot.raw else ballot.choices()
    state, verdict = _accept(ballot.state, tree, chosen)
    return _emit.annotated(ballot, state, verdict.kept), verdict


def _best_tokens(logits: jax.Array, valid: jax.Array) -> jax.Array:
    """`argmax`, with a program for each node that was run. `valid` covers the whole tree."""
    batch, nodes, _ = logits.shape

    def best_tokens(program: jax.Array, logits: Ref, valid: Ref, chosen: Ref) -> None:
        b, node = lanes.divide(program, nodes)
        chosen[b, node] = jax.lax.cond(
            valid[b, node],
            lambda: argmax_kernel.best_token(logits.at[b, node]),
            lambda: jnp.int32(-1),
        )

    logits = logits.astype(jnp.float32) if logits.dtype == jnp.float64 else logits
    outputs = (ints(batch, nodes),)
    return launch(best_tokens, batch * nodes, (logits, valid), outputs)[0]


def _accept(state: State, tree: Block, chosen: jax.Array) -> tuple[State, Verdict]:
    """A program for each request, and one more for the pace, which the batch shares."""
    (batch, nodes), width = chosen.shape, state.max_depth + 1
    pace = state.pace

    def accept(program: jax.Array, given: Ref, updated: Ref, verdict: Verdict) -> None:
        lanes.when(program < batch, lambda: _request(state, program, given | updated, verdict))
        if pace is not None:
            lanes.when(program == batch, functools.partial(_learn, pace, given | updated))

    given = fields(tree, "tokens", "parents", "valid") | {"chosen": chosen}
    given |= fields(state.requests, "prompt_lengths", "budgets", "eos_token_ids", "stop_sequences")
    updated = fields(state, *_UPDATED, *["accepted_by_depth"] * (width > 1))
    names = list(updated)
    if pace is not None:
        given |= fields(pace, "guesses")
        updated |= pace_scalars(pace) | fields(pace, "confidence")
    shapes: Ref = ints(batch, width), ints(batch), ints(batch, width)
    rest: Ref = ints(batch, min(width, nodes)), ints(batch, 1), ints(batch)
    outputs = updated, Verdict(ops.Accepted(*shapes), *rest)
    updated, verdict = launch(accept, batch + bool(pace), (given,), outputs)
    if pace is not None:
        pace = dataclasses.replace(with_scalars(pace, updated), confidence=updated["confidence"])
    return dataclasses.replace(state, pace=pace, **{name: updated[name] for name in names}), verdict


def _request(state: State, b: jax.Array, refs: Ref, verdict: Ref) -> None:
    request, runs = one_request(state, b, refs), refs["valid"][b, 0]
    drafts, parents, chosen = (lanes.load(refs[x].at[b]) for x in ("tokens", "parents", "chosen"))
    valid = (parents >= 0) | (runs & (lanes.iota(len(parents)) == 0))
    tokens, accepted, path = verify.walk(drafts, parents, chosen, valid, None, state.max_depth + 1)

    # A request that is invalid for its negative budget has less than no room.
    count, stop = tokens_left(request).clip(0, accepted), jnp.int32(-1)
    if (stops := refs["stop_sequences"]) is not None:
        stop = _first_stop(stops.at[b], request, b, tokens, count)
        count = lanes.where(stop >= 0, stop + 1, count)
    eos = refs["eos_token_ids"]
    count, hit_eos = verify.cut(tokens, count, eos.at[b] if eos.ndim == 2 else eos)
    last = lanes.where(count > 0, lanes.at(tokens, count - 1), 0)
    reasons = endings(last, hit_eos, (stop >= 0) & (count == stop + 1))
    count = lanes.where(last < 0, count - 1, count)
    drafted = jnp.minimum(count, accepted - 1)

    def append(j: jax.Array, _: None) -> None:
        refs["text"][b, request.lengths + j] = lanes.at(tokens, j)
        refs["drafted"][b, request.lengths + j] = j < drafted

    def tally(depth: jax.Array, _: None) -> None:
        refs["accepted_by_depth"][b, depth] += 1

    lanes.loop(count, append)
    if state.max_depth:
        lanes.loop(drafted, tally)
    ended = finish_requests(dataclasses.replace(request, lengths=request.lengths + count), reasons)
    refs["status"][b], refs["lengths"][b] = ended.status, ended.lengths
    refs["committed"][b] += count
    refs["rounds"][b] += lanes.where(runs, jnp.int32(1), 0)
    refs["proposed"][b] += lanes.count(parents >= 0)

    lanes.store(verdict.kept.tokens.at[b], verify.keep(tokens, count))
    for row in verdict.kept.path, verdict.committed:
        lanes.store(row.at[b], verify.keep(path, count))
    verdict.kept.count[b] = count
    verdict.last_node[b, 0] = lanes.at(path, count - 1)
    verdict.own_token[b] = lanes.at(tokens, count - 1)


def _first_stop(
    stops: Ref, request: State, b: jax.Array, tokens: jax.Array, count: jax.Array
) -> jax.Array:
    """`first_stop` among the first `count` tokens, for one request's sequences [S, L]."""

    def output(j: jax.Array) -> jax.Array:
        """New token j. Below 0 come the tokens of earlier rounds, and then -1."""
        position = request.lengths + j
        in_output = (j < 0) & (position >= request.requests.prompt_lengths)
        old = lanes.read(request.text.at[b], lanes.where(in_output, position, -1))
        return lanes.where(j >= 0, lanes.at(tokens, j), old)

    def earliest(s: jax.Array, first: jax.Array) -> jax.Array:
        length = _leading(lambda i: lanes.read(stops.at[s], i) >= 0)

        def falls_short(j: jax.Array) -> jax.Array:
            def agrees(back: jax.Array) -> jax.Array:
                wanted = lanes.read(stops.at[s], length - 1 - back)
                return (wanted >= 0) & (wanted == output(j - back))

            return _leading(agrees) < length

        return jax.lax.cond(
            length > 0, lambda: _leading(lambda j: (j < first) & falls_short(j)), lambda: first
        )

    first = lanes.loop(stops.shape[0], earliest, count)
    return lanes.where(first < count, first, -1)


def _leading(holds: Ref) -> jax.Array:
    """For how many of 0, 1, 2 and so on `holds` is true before it first is not."""
    start = jnp.int32(-1), jnp.bool(True)
    return jax.lax.while_loop(lambda c: c[1], lambda c: (c[0] + 1, holds(c[0] + 1)), start)[0]


def _learn(pace: TreeBudget, refs: Ref) -> None:
    """`Pace.after`. A request's first token is the one that was chosen after its root."""

    def judge(b: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        emitted, confidence = refs["chosen"][b, 0], refs["confidence"][b]
        refs["confidence"][b] = jnp.float32(0)
        judged = (emitted >= 0) & (confidence > 0)
        hit = judged & (lanes.first(lanes.load(refs["guesses"].at[b]) == emitted) >= 0)
        hits, expected = totals
        return lanes.where(hit, hits + 1, hits), lanes.where(
            judged, expected + confidence, expected
        )

    totals = lanes.loop(refs["chosen"].shape[0], judge, (jnp.float32(0), jnp.float32(0)))
    learned = with_scalars(pace, refs).learned(*totals)
    refs["hits"][0], refs["expected"][0] = learned.hits, learned.expected
    refs["clock"][0] = learned.clock
