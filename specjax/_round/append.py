"""Adds to the text the accepted tokens that come before a request's end."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.dispatch import looping_on_cpu
from specjax._protocols import Block
from specjax._round.logits import DEAD_END, NO_PATH, NON_FINITE, NodeLogits
from specjax._state.logprobs import Logprobs
from specjax._state.state import State
from specjax._state.stop_sequences import first_stop
from specjax._status import Status
from specjax._targets import logits_at
from specjax._util.indexing import first_true, take
from specjax.ops._verify import first_entries


class Verdict(NamedTuple):
    """What a round emitted, in the forms that its last stages read."""

    kept: ops.Accepted
    committed: jax.Array  # `kept.path`, no wider than the block that was run
    last_node: jax.Array  # int32 [B, 1]: the end of that path, or -1
    own_token: jax.Array  # int32 [B]: the last token before any teacher forcing, or -1


def settle(ballot: NodeLogits, tree: Block) -> tuple[State, Verdict]:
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


def tokens_left(state: State) -> jax.Array:
    """int32 [B]: how many more tokens each request may emit."""
    return jnp.minimum(_budget_left(state), state.text.shape[1] - state.lengths)


def emit(
    ballot: NodeLogits, accepted: ops.Accepted, own_tokens: jax.Array
) -> tuple[State, ops.Accepted]:
    """Appends `accepted` up to the first token that ends each request, and returns that much.

    `own_tokens` [B, A] are the accepted tokens as they were before any teacher forcing.
    """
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
        accepted_by_depth=state.accepted_by_depth
        + (jnp.arange(state.max_depth)[None] < drafts[:, None]),
        drafted=jnp.where(offset < 0, state.drafted, offset < drafts[:, None]),
    )
    return annotated(ballot, finish_requests(state, reasons), kept), kept


def annotated(ballot: NodeLogits, state: State, kept: ops.Accepted) -> State:
    """With the constraint and the logprobs brought up to the tokens that were `kept`."""
    constraint = state.constraint
    if constraint is not None:
        node, token = (take(field, kept.count[:, None] - 1) for field in (kept.path, kept.tokens))
        before = take(ballot.automaton_states, node)
        constraint = constraint.advance(before[:, 0], token[:, 0], kept.count > 0)
    logprobs = state.logprobs and _with_logprobs(ballot, state.logprobs, kept)
    return dataclasses.replace(state, constraint=constraint, logprobs=logprobs)


def endings(last: jax.Array, hit_eos: jax.Array, hit_stop: jax.Array) -> dict[Status, jax.Array]:
    """Reasons for `end`, from the `last` token that was kept, or what stands in its place."""
    return {
        Status.NON_FINITE: last == NON_FINITE,
        Status.DEAD_END: last == DEAD_END,
        Status.NO_PATH: last == NO_PATH,
        Status.EOS: hit_eos,
        Status.STOP: hit_stop,
    }


def finish_requests(state: State, reasons: dict[Status, jax.Array]) -> State:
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
    """What comes up to each request's end, and the reasons for `end`."""
    requests, most = state.requests, tokens_left(state)
    stop = jnp.full_like(most, -1)
    if requests.stop_sequences is not None:
        span = state.text, requests.prompt_lengths, state.lengths
        stop = first_stop(requests.stop_sequences, *span, accepted.tokens)
        most = jnp.where(stop >= 0, jnp.minimum(most, stop + 1), most)
    eos = requests.eos_token_ids
    if eos.ndim == 1:
        kept, hit_eos = ops.truncate(accepted, most, eos, implementation=state.implementation)
    else:  # each request has ids of its own
        is_eos = (accepted.tokens[..., None] == eos[:, None]).any(-1) & (accepted.tokens >= 0)
        first, count = first_true(is_eos), jnp.minimum(accepted.count, most).clip(0)
        hit_eos = (first >= 0) & (first < count)
        kept = first_entries(accepted.tokens, jnp.where(hit_eos, first + 1, count), accepted.path)
    last = jnp.where(kept.count > 0, take(kept.tokens, kept.count[:, None] - 1)[:, 0], 0)
    reasons = endings(last, hit_eos, (stop >= 0) & (kept.count == stop + 1))
    # What stands in place of a token gives the reason, and is not emitted.
    return first_entries(kept.tokens, kept.count - (last < 0), kept.path), reasons


def _with_logprobs(ballot: NodeLogits, logprobs: Logprobs, kept: ops.Accepted) -> Logprobs:
    state = ballot.state

    def score(logprobs: Logprobs, j: jax.Array | int, count: int) -> Logprobs:
        nodes, tokens = (
            jax.lax.dynamic_slice_in_dim(field, j, count, 1) for field in (kept.path, kept.tokens)
        )
        if logprobs.processed:
            rows = ballot.log_probabilities(nodes)
        else:
            rows = jax.nn.log_softmax(logits_at(ballot.logits, nodes).astype(jnp.float32))
        return logprobs.write(state.lengths + j, rows, tokens, state.implementation)

    def one_at_a_time() -> Logprobs:
        """Most rounds emit far fewer tokens than they could."""
        turns = kept.count.max()
        return jax.lax.fori_loop(jnp.int32(0), turns, lambda j, old: score(old, j, 1), logprobs)

    most = min(kept.path.shape[1], ballot.logits.shape[1])
    return looping_on_cpu(
        state.implementation, loop=one_at_a_time, at_once=lambda: score(logprobs, 0, most)
    )


def _budget_left(state: State) -> jax.Array:
    return state.requests.budgets - (state.lengths - state.requests.prompt_lengths)
