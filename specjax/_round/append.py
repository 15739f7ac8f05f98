"""Adds accepted tokens to the text, and updates the constraint's state and the logprobs."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.dispatch import looping_on_cpu
from specjax._round.logits import NodeLogits
from specjax._round.stopping import finish_requests, truncate_at_stop
from specjax._state.logprobs import Logprobs, logprob_entries
from specjax._state.state import State
from specjax._targets import logits_at
from specjax._util.indexing import take


class Acceptance(NamedTuple):
    """What a round emitted, in the forms that its last stages read."""

    kept: ops.Accepted
    commit_path: jax.Array  # `kept.path`, no wider than the block that was run
    last_node: jax.Array  # int32 [B, 1]: the end of that path, or -1
    own_token: jax.Array  # int32 [B]: the last token before any teacher forcing, or -1


def append_tokens(
    state: State, accepted: ops.Accepted, own_tokens: jax.Array
) -> tuple[State, ops.Accepted]:
    """Appends `accepted` up to the first token that finishes each request, and returns that much.

    `own_tokens` [B, A] are the accepted tokens as they were before any teacher forcing.
    """
    (kept, reasons), progress = truncate_at_stop(state, accepted), state.progress
    append = functools.partial(
        ops.write_kv, start=state.lengths, implementation=state.implementation
    )
    drafts = jnp.minimum(kept.count, accepted.count - 1)[:, None]
    offset = jnp.arange(state.text.shape[1], dtype=jnp.int32)[None] - state.lengths[:, None]
    state = state.with_progress(
        own_text=None if progress.own_text is None else append(progress.own_text, own_tokens),
        accepted_by_depth=progress.accepted_by_depth + (jnp.arange(state.max_depth)[None] < drafts),
        drafted=jnp.where(offset < 0, progress.drafted, offset < drafts),
    )
    text, lengths = append(state.text, kept.tokens), state.lengths + kept.count
    return finish_requests(dataclasses.replace(state, text=text, lengths=lengths), reasons), kept


def update_constraint_and_logprobs(logits: NodeLogits, state: State, kept: ops.Accepted) -> State:
    """Advances both over the tokens that were `kept`."""
    if (constraint := state.requests.constraint) is not None:
        node, token = (take(field, kept.count[:, None] - 1) for field in (kept.path, kept.tokens))
        constraint = constraint.advance(logits.cursors.take(node), token, kept.count[:, None] > 0)
        state = state.with_requests(constraint=constraint)
    if (logprobs := state.progress.logprobs) is not None:
        state = state.with_progress(logprobs=_write_logprobs(logits, logprobs, kept))
    return state


def _write_logprobs(logits: NodeLogits, logprobs: Logprobs, kept: ops.Accepted) -> Logprobs:
    state, k = logits.state, logprobs.top.shape[-1]

    def score(logits: NodeLogits, nodes: jax.Array, tokens: jax.Array) -> dict[str, jax.Array]:
        if logprobs.processed:
            scores = logits.log_probabilities(nodes)
        else:
            # Where no token was emitted, the node may be padding, whose logits were not written.
            raw = jnp.where(tokens[..., None] >= 0, logits_at(logits.raw, nodes), 0)
            scores = jax.nn.log_softmax(raw.astype(jnp.float32))
        return logprob_entries(scores, tokens, k, state.implementation)

    def write_one(j: jax.Array, logprobs: Logprobs) -> Logprobs:
        node, token = (jax.lax.dynamic_slice_in_dim(x, j, 1, 1) for x in (kept.path, kept.tokens))
        new = logits.map_requests(score, node, token, blank=logprobs.blank_entries())
        return logprobs.write(state.lengths + j, new, state.implementation)

    def one_at_a_time() -> Logprobs:
        """Most rounds emit far fewer tokens than they could."""
        return jax.lax.fori_loop(jnp.int32(0), kept.count.max(), write_one, logprobs)

    def at_once() -> Logprobs:
        width = min(kept.path.shape[1], logits.raw.shape[1])
        new = score(logits, kept.path[:, :width], kept.tokens[:, :width])
        return logprobs.write(state.lengths, new, state.implementation)

    return looping_on_cpu(state.implementation, loop=one_at_a_time, at_once=at_once)
