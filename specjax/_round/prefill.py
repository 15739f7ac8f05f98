"""Runs the prompts in chunks, and emits each request's first token."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from specjax._capabilities import DrafterCapabilities
from specjax._drafting import request_taps
from specjax._protocols import Drafter, Pass, Target, text_at
from specjax._round import paging
from specjax._round.append import emit
from specjax._round.logits import NodeLogits
from specjax._sharding.mesh import per_shard
from specjax._state.state import State
from specjax._targets import (
    chain,
    chunk_width,
    forward,
    forward_at,
    logits_at,
    order_after,
    whole_path,
)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def prefill(
    target: Target, drafter: Drafter | None, state: State, bitmask: jax.Array | None
) -> State:
    state = jax.lax.while_loop(
        lambda state: (_unread(state) > 0).any(),
        functools.partial(_run_chunk, target, drafter, bitmask),
        state,
    )
    return paging.give_back(target, state)


def _unread(state: State) -> jax.Array:
    return jnp.where(state.running, state.requests.prompt_lengths - state.committed, 0).clip(0)


def _shows_logits(drafter: Drafter | None, state: State) -> bool:
    """A crowd's small trees would not repay them, so a drafter that can do without must."""
    if drafter is None or not DrafterCapabilities(drafter).reads_prompt_logits:
        return False
    crowded = state.pace is not None and state.pace.declined is not None
    return not (crowded and DrafterCapabilities(drafter)._can_spare_prompt_logits)


def _run_chunk(
    target: Target, drafter: Drafter | None, bitmask: jax.Array | None, state: State
) -> State:
    state, unread = paging.seat(target, state, _unread(state))
    batch, capacity = state.text.shape
    width = chunk_width(target, batch, capacity, state.rule._by_probability)
    start, count = state.committed, unread.clip(max=width)
    block = request_taps(chain(text_at(state.text, start, width), start, count), drafter)
    last = count[:, None] - 1
    if _shows_logits(drafter, state):
        output, cache = forward(target, state.cache, block)
        logits = logits_at(output.logits, last)
    else:
        logits, output, cache = forward_at(target, state.cache, block, last)
        output = dataclasses.replace(output, logits=None)  # type: ignore[arg-type]

    # A prompt's last token is a tree of one node, for the requests that this chunk completes.
    completes = ((count > 0) & (count == unread)).astype(jnp.int32)
    root = chain(text_at(state.text, start + count - 1, 1), start + count - 1, completes)
    ballot = NodeLogits(state, root, logits, bitmask=bitmask, after_prompt=True)
    state, _ = emit(ballot, *state.rule._accept(ballot))

    path = whole_path(block)
    cache = target.commit(cache, block, order_after(logits, path), count)
    tokens = jnp.where(block.valid, text_at(state.text, start + 1, width), -1)
    seen = Pass(block, output, path, count, tokens, state.text, prompt=True)
    draft = None if drafter is None else drafter.observe(state.draft, seen)
    return dataclasses.replace(state, cache=cache, draft=draft, committed=start + count)
