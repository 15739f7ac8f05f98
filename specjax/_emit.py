"""Adds to the text the accepted tokens that come before a request's end."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._ballot import DEAD_END, NO_PATH, UNSOUND, Ballot
from specjax._logprobs import Logprobs
from specjax._protocols import Block
from specjax._state import State
from specjax._status import Status
from specjax._stops import first_stop
from specjax._targets import logits_at
from specjax.ops._indexing import take


class Verdict(NamedTuple):
    """What a round emitted, in the forms that its last stages read."""

    kept: ops.Accepted
    committed: jax.Array  # `kept.path`, no wider than the block that was run
    last_node: jax.Array  # int32 [B, 1]: the end of that path, or -1
    own_token: jax.Array  # int32 [B]: the last token before any teacher forcing, or -1


def settle(ballot: Ballot, tree: Block) -> tuple[State, Verdict]:
    """Judges a round's pass, which ran a prefix of `tree`, emits, and counts what happened."""
    accepted, own_tokens = ballot.state.rule._accept(ballot)
    state, kept = emit(ballot, accepted, own_tokens)
    state = dataclasses.replace(
        state,
        committed=state.committed + kept.count,
        pace=state.pace and state.pace.after(kept.tokens[:, 0]),
        rounds=state.rounds + tree.valid[:, 0],
        proposed=state.proposed + tree.valid[:, 1:].sum(1, dtype=jnp.int32),
    )
    last, committed = kept.count[:, None] - 1, kept.path[:, : ballot.block.valid.shape[1]]
    return state, Verdict(kept, committed, take(kept.path, last), take(own_tokens, last)[:, 0])


def room(state: State) -> jax.Array:
    """int32 [B]: how many more tokens each request may emit."""
    return jnp.minimum(_budget_left(state), state.text.shape[1] - state.lengths)


def emit(
    ballot: Ballot, accepted: ops.Accepted, own_tokens: jax.Array
) -> tuple[State, ops.Accepted]:
    """Appends `accepted` up to the first token that ends each request, and returns that much."""
    state = ballot.state
    kept, reasons = _cut(state, accepted)
    append = functools.partial(
        ops.write_kv, start=state.lengths, implementation=state.implementation
    )
    drafts = jnp.minimum(kept.count, accepted.count - 1)
    offset = jnp.arange(state.text.shape[1], dtype=jnp.int32)[None] - state.lengths[:, None]
    state = dataclasses.replace(
        state,
        text=append(state.text, kept.tokens),
        own_text=None if state.own_text is None else append(state.own_text, own_tokens),
        lengths=state.lengths + kept.count,
        constraint=state.constraint and state.constraint.advance(kept.tokens, kept.count),
        logprobs=state.logprobs and _with_logprobs(ballot, state.logprobs, kept),
        accepted_by_depth=state.accepted_by_depth
        + (jnp.arange(state.max_depth)[None] < drafts[:, None]),
        drafted=jnp.where(offset < 0, state.drafted, offset < drafts[:, None]),
    )
    return end(state, reasons), kept


def end(state: State, reasons: dict[Status, jax.Array]) -> State:
    """Ends running requests for the first of `reasons` that holds, or for lack of room."""
    reasons = reasons | {
        Status.LENGTH: _budget_left(state) <= 0,
        Status.CACHE_FULL: state.lengths >= state.text.shape[1],
    }
    status = state.status
    for reason, holds in reasons.items():
        status = jnp.where(holds & (status == int(Status.RUNNING)), int(reason), status)
    return dataclasses.replace(state, status=status)


def _cut(state: State, accepted: ops.Accepted) -> tuple[ops.Accepted, dict[Status, jax.Array]]:
    requests, most = state.requests, room(state)
    stop = jnp.full_like(most, -1)
    if requests.stop_sequences is not None:
        span = state.text, requests.prompt_lengths, state.lengths
        stop = first_stop(requests.stop_sequences, *span, accepted.tokens)
        most = jnp.where(stop >= 0, jnp.minimum(most, stop + 1), most)
    kept, hit_eos = ops.truncate(
        accepted, most, requests.eos_token_ids, implementation=state.implementation
    )
    last = jnp.where(kept.count > 0, take(kept.tokens, kept.count[:, None] - 1)[:, 0], 0)
    return _first(kept, kept.count - (last < 0)), {
        Status.NON_FINITE: last == UNSOUND,
        Status.DEAD_END: last == DEAD_END,
        Status.NO_PATH: last == NO_PATH,
        Status.EOS: hit_eos,
        Status.STOP: (stop >= 0) & (kept.count == stop + 1),
    }


def _with_logprobs(ballot: Ballot, logprobs: Logprobs, kept: ops.Accepted) -> Logprobs:
    """Scores one emitted token at a time: most rounds emit far fewer than they could."""

    def score(j: jax.Array, logprobs: Logprobs) -> Logprobs:
        node = kept.path[:, j, None]
        if logprobs.processed:
            row = ballot.log_probabilities(node)
        else:
            row = jax.nn.log_softmax(logits_at(ballot.logits, node).astype(jnp.float32))
        position = jnp.where(j < kept.count, ballot.state.lengths + j, -1)
        return logprobs.write(position, row, kept.tokens[:, j], ballot.state.implementation)

    return jax.lax.fori_loop(jnp.int32(0), kept.count.max(), score, logprobs)


def _budget_left(state: State) -> jax.Array:
    return state.requests.budgets - (state.lengths - state.requests.prompt_lengths)


def _first(accepted: ops.Accepted, count: jax.Array) -> ops.Accepted:
    kept = jnp.arange(accepted.tokens.shape[1])[None] < count[:, None]
    return ops.Accepted(
        jnp.where(kept, accepted.tokens, -1), count, jnp.where(kept, accepted.path, -1)
    )
