"""From logits to text, in two kernels: one chooses the tokens, and one does all the rest."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import launch
from specjax._protocols import Block
from specjax._round.append import Acceptance
from specjax._round.kernels.refs import fields, one_request
from specjax._round.kernels.sample import sample_tokens
from specjax._round.logits import NodeLogits
from specjax._round.stopping import finish_reasons, finish_requests, tokens_left
from specjax._sampling import argmax_kernel
from specjax._state.state import State
from specjax._util.indexing import ints
from specjax.ops._pallas import verify


def accept_and_append(logits: NodeLogits, tree: Block) -> tuple[State, Acceptance]:
    return _accept(logits.state, tree, _target_tokens(logits, tree))


def _target_tokens(logits: NodeLogits, tree: Block) -> jax.Array:
    """`NodeLogits.target_tokens`. Only masks and a user's processor are left to XLA."""
    if not logits.has_only_sampling_options:
        return logits.target_tokens()
    raw = logits.raw.astype(jnp.float32) if logits.raw.dtype == jnp.float64 else logits.raw
    if logits.noise is None:
        return _best_tokens(raw, tree.valid)
    return sample_tokens(logits.state, logits.noise, tree, raw)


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

    outputs = (ints(batch, nodes),)
    return launch(best_tokens, batch * nodes, (logits, valid), outputs)[0]


def _accept(state: State, tree: Block, chosen: jax.Array) -> tuple[State, Acceptance]:
    """A program for each request."""
    (batch, nodes), width = chosen.shape, state.max_depth + 1

    def accept(b: jax.Array, given: Ref, own: Ref, progress: Ref, acceptance: Ref) -> None:
        _accept_one(state, b, given | own | progress, acceptance)

    given = fields(tree, "tokens", "parents", "valid") | {"chosen": chosen}
    given |= fields(state.requests, "prompt_lengths", "budgets", "eos_token_ids", "stop_sequences")
    counts = "committed", "rounds", "proposed", *["accepted_by_depth"] * (width > 1)
    updated = fields(state, "status", "text", "lengths"), fields(state.progress, "drafted", *counts)
    shapes: Ref = ints(batch, width), ints(batch), ints(batch, width)
    rest: Ref = ints(batch, min(width, nodes)), ints(batch, 1), ints(batch)
    outputs = *updated, Acceptance(ops.Accepted(*shapes), *rest)
    own, progress, acceptance = launch(accept, batch, (given,), outputs)
    return dataclasses.replace(state, **own).with_progress(**progress), acceptance


def _accept_one(state: State, b: jax.Array, refs: Ref, acceptance: Ref) -> None:
    request, runs = one_request(state, b, refs), refs["valid"][b, 0]
    drafts, parents, chosen = (lanes.load(refs[x].at[b]) for x in ("tokens", "parents", "chosen"))
    valid = (parents >= 0) | (runs & (lanes.iota(len(parents)) == 0))
    tokens, accepted, path = verify.walk(drafts, parents, chosen, valid, None, state.max_depth + 1)

    # A request that is invalid for its negative budget has a negative number of tokens left.
    count, stop = tokens_left(request).clip(0, accepted), jnp.int32(-1)
    if (stops := refs["stop_sequences"]) is not None:
        stop = _first_stop(stops.at[b], request, b, tokens, count)
        count = lanes.where(stop >= 0, stop + 1, count)
    eos = refs["eos_token_ids"]
    count, hit_eos = verify.cut(tokens, count, eos.at[b] if eos.ndim == 2 else eos)
    last = lanes.where(count > 0, lanes.at(tokens, count - 1), 0)
    reasons = finish_reasons(last, hit_eos, (stop >= 0) & (count == stop + 1))
    count = lanes.where(last < 0, count - 1, count)
    drafted = jnp.minimum(count, accepted - 1)

    def append(j: jax.Array, _: None) -> None:
        refs["text"][b, request.lengths + j] = lanes.at(tokens, j)
        refs["drafted"][b, request.lengths + j] = j < drafted

    def count_accepted(depth: jax.Array, _: None) -> None:
        refs["accepted_by_depth"][b, depth] += 1

    lanes.loop(count, append)
    if state.max_depth:
        lanes.loop(drafted, count_accepted)
    ended = finish_requests(dataclasses.replace(request, lengths=request.lengths + count), reasons)
    refs["status"][b], refs["lengths"][b] = ended.status, ended.lengths
    refs["committed"][b] += count
    refs["rounds"][b] += lanes.where(runs, jnp.int32(1), 0)
    refs["proposed"][b] += lanes.count(parents >= 0)

    lanes.store(acceptance.kept.tokens.at[b], verify.keep(tokens, count))
    for row in acceptance.kept.path, acceptance.commit_path:
        lanes.store(row.at[b], verify.keep(path, count))
    acceptance.kept.count[b] = count
    acceptance.last_node[b, 0] = lanes.at(path, count - 1)
    acceptance.own_token[b] = lanes.at(tokens, count - 1)


def _first_stop(
    stops: Ref, request: State, b: jax.Array, tokens: jax.Array, count: jax.Array
) -> jax.Array:
    """`stopping._first_stop` among the first `count` tokens, for one request's sequences [S, L]."""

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
