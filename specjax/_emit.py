"""Choosing a pass's tokens, and adding to the text those that come before a request's end."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._protocols import Block
from specjax._state import State
from specjax._status import Status
from specjax.ops._indexing import take
from specjax.ops._ranking import argmax


def accept(state: State, block: Block, logits: jax.Array) -> ops.Accepted:
    """The longest path that the target agrees with. It ends in -1 where the logits are unsound."""
    return ops.verify_greedy(
        block.tokens,
        block.parents,
        argmax(logits, block.valid, implementation=state.implementation),
        valid=block.valid,
        max_depth=state.accepted_by_depth.shape[1],
        implementation=state.implementation,
    )


def room(state: State) -> jax.Array:
    """int32 [B]: how many more tokens each request may emit."""
    return jnp.minimum(_budget_left(state), state.text.shape[1] - state.lengths)


def emit(state: State, accepted: ops.Accepted) -> tuple[State, ops.Accepted]:
    """Appends `accepted` up to the first token that ends each request, and returns that much."""
    kept, hit_eos = ops.truncate(
        accepted, room(state), state.requests.eos_token_ids, implementation=state.implementation
    )
    unsound = (kept.count > 0) & (take(kept.tokens, kept.count[:, None] - 1)[:, 0] < 0)
    kept = _first(kept, kept.count - unsound)

    column = jnp.arange(kept.tokens.shape[1], dtype=jnp.int32)[None]
    text = ops.write_kv(state.text, kept.tokens, state.lengths, implementation=state.implementation)
    was_draft = column[:, :-1] < jnp.minimum(kept.count, accepted.count - 1)[:, None]
    state = dataclasses.replace(
        state,
        text=text,
        lengths=state.lengths + kept.count,
        accepted_by_depth=state.accepted_by_depth + was_draft,
    )
    return end(state, {Status.NON_FINITE: unsound, Status.EOS: hit_eos}), kept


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


def _budget_left(state: State) -> jax.Array:
    return state.requests.budgets - (state.lengths - state.requests.prompt_lengths)


def _first(accepted: ops.Accepted, count: jax.Array) -> ops.Accepted:
    kept = jnp.arange(accepted.tokens.shape[1])[None] < count[:, None]
    return ops.Accepted(
        jnp.where(kept, accepted.tokens, -1), count, jnp.where(kept, accepted.path, -1)
    )
