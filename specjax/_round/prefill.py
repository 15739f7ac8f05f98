"""Chunked prefill: runs the prompts, and emits each request's first token."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from specjax._capabilities import DrafterCapabilities
from specjax._drafting import taps_of
from specjax._protocols import Drafter, Pass, Target, text_at
from specjax._round.append import append_tokens, update_constraint_and_logprobs
from specjax._round.logits import NodeLogits
from specjax._round.paging import allocate_prompt_pages, free_pages
from specjax._sharding.mesh import per_shard
from specjax._state.state import State
from specjax._targets import Chunk, chain, chunk_width, feed_text, is_paged, whole_path


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def prefill(
    target: Target, drafter: Drafter | None, state: State, bitmask: jax.Array | None
) -> State:
    run = functools.partial(_prefill_those_with_pages, target, drafter, bitmask)
    if not is_paged(target):
        return run(state)
    # The pool may not hold all the prompts at once.
    return free_pages(target, jax.lax.while_loop(lambda state: _waiting(state).any(), run, state))


def _waiting(state: State) -> jax.Array:
    return state.running & (state.progress.committed < state.requests.prompt_lengths)


def _prefill_those_with_pages(
    target: Target, drafter: Drafter | None, bitmask: jax.Array | None, state: State
) -> State:
    state, ready = allocate_prompt_pages(target, state, _waiting(state))
    (batch, capacity), start = state.text.shape, state.progress.committed
    cache, state = feed_text(
        target,
        state.cache,
        state.text,
        start,
        jnp.where(ready, state.requests.prompt_lengths, start),
        chunk_width(target, batch, capacity, state.requests.rule._by_probability),
        functools.partial(_after_chunk, drafter, bitmask),
        dataclasses.replace(state, cache=None),
        taps=taps_of(drafter),
        all_logits=_needs_prompt_logits(drafter, state),
    )
    return dataclasses.replace(state, cache=cache)


def _needs_prompt_logits(drafter: Drafter | None, state: State) -> bool:
    """Large batches get small trees, which do not repay them. Skip them if the drafter allows."""
    stated = DrafterCapabilities(drafter)
    if drafter is None or not stated.reads_prompt_logits:
        return False
    compute_bound = state.tree_budget is not None and state.tree_budget.declined is not None
    return not (compute_bound and stated._can_spare_prompt_logits)


def _after_chunk(
    drafter: Drafter | None, bitmask: jax.Array | None, state: State, chunk: Chunk
) -> State:
    """Emits a token for each prompt that the chunk completes. Shows the chunk to the drafter."""
    block, count, end = chunk.block, chunk.count, chunk.block.start + chunk.count
    # A prompt's last token is verified as a tree of one node.
    completes = (count > 0) & (end == state.requests.prompt_lengths)
    root = chain(text_at(state.text, end - 1, 1), end - 1, completes.astype(jnp.int32))
    logits = NodeLogits(state, root, chunk.last_logits, bitmask=bitmask, after_prompt=True)
    state, kept = append_tokens(state, *logits.rule._accept(logits))
    state = update_constraint_and_logprobs(logits, state, kept).with_progress(committed=end)
    if drafter is None:
        return state
    tokens = jnp.where(block.valid, text_at(state.text, block.start + 1, block.valid.shape[1]), -1)
    seen = Pass(block, chunk.output, whole_path(block), count, tokens, state.text, prompt=True)
    return dataclasses.replace(state, draft=drafter.observe(state.draft, seen))
