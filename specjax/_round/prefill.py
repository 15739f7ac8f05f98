"""Chunked prefill: runs the prompts, and emits each request's first token."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjax._capabilities import DrafterCapabilities, TargetCapabilities
from specjax._drafting import taps_of
from specjax._protocols import Drafter, Pass, Target, text_at
from specjax._round.append import append_tokens, update_constraint_and_logprobs
from specjax._round.draft import observe
from specjax._round.logits import NodeLogits
from specjax._round.paging import allocate_prompt_pages, free_pages
from specjax._sharding.mesh import per_shard, to_host
from specjax._state.state import State
from specjax._status import Status
from specjax._targets import Chunk, chain, chunk_width, feed_text, is_paged, whole_path
from specjax._util.devices import on_cpu

# Every request's cache ends in a chunk's worth of spare slots: at most this part of its capacity.
_CAPACITY_PER_ROW_CHUNK = 4


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def prefill(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: jax.Array | None,
    chunks: int | None = None,
) -> State:
    """Runs the waiting prompts side by side, in passes of the batch's shape.

    Args:
        chunks: the most passes for each prompt. Call it again while `any_waiting`.
    """
    batch, capacity = state.text.shape
    width = chunk_width(target, batch, capacity, state.requests.rule._by_probability)
    feed = functools.partial(_feed_prompts, target, drafter, bitmask, width, chunks)
    return _as_pages_allow(target, feed, state, once=chunks is not None)


def any_waiting(state: State) -> bool:
    """Whether a concrete state has a prompt to prefill. It waits for the device."""
    status, committed, lengths = to_host(
        (state.status, state.progress.committed, state.requests.prompt_lengths)
    )
    return bool(((status == Status.RUNNING) & (committed < lengths)).any())


def prefill_admitted(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: Any = None,
    chunks: int | None = None,
) -> State:
    """`prefill` for a few new requests among running ones, after `match_shapes`."""
    if len(state.status) > 1 and _prefills_by_row(target, drafter):
        return _prefill_by_row(target, drafter, state, bitmask, chunks)
    return prefill(target, drafter, state, bitmask, chunks)


def widest_chunk(
    target: Target, drafter: Drafter | None, batch: int, capacity: int, isolated: bool
) -> int:
    """That of a request which is prefilled alone, where it can be, and else the batch's."""
    width = chunk_width(target, batch, capacity, isolated)
    if not _prefills_by_row(target, drafter):
        return width
    alone = chunk_width(target, 1, capacity, isolated)
    return max(width, min(alone, capacity // _CAPACITY_PER_ROW_CHUNK))


def _prefills_by_row(target: Target, drafter: Drafter | None) -> bool:
    """An accelerator pays for the other rows' padding, which a CPU's kernels skip."""
    separable = drafter is None or DrafterCapabilities(drafter)._separable_rows
    return separable and TargetCapabilities(target)._separable_rows and not on_cpu()


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def _prefill_by_row(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: jax.Array | None,
    chunks: int | None,
) -> State:
    """Takes each waiting request out of the state, runs it as a batch of one, and puts it back."""
    batch, capacity = state.text.shape
    width = widest_chunk(target, drafter, batch, capacity, state.requests.rule._by_probability)

    def has_rows(leaf: jax.Array) -> bool:
        return leaf.shape[:1] == (batch,)

    def feed_first(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, ready = carry
        row = jnp.argmax(ready)

        def take(leaf: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(leaf, row, 1) if has_rows(leaf) else leaf

        def put(leaf: jax.Array, own: jax.Array) -> Any:
            return jax.lax.dynamic_update_slice_in_dim(leaf, own, row, 0) if has_rows(leaf) else own

        own_bitmask, *own = jax.tree.map(take, (bitmask, *carry))
        alone = _feed_prompts(target, drafter, own_bitmask, width, chunks, *own)
        return jax.tree.map(put, state, alone), ready.at[row].set(False)

    def feed(state: State, ready: jax.Array) -> State:
        return jax.lax.while_loop(lambda carry: carry[1].any(), feed_first, (state, ready))[0]

    return _as_pages_allow(target, feed, state, once=chunks is not None)


def _as_pages_allow(
    target: Target, feed: Callable[[State, jax.Array], State], state: State, *, once: bool
) -> State:
    """Calls `feed` with the waiting requests, bool [B], whose prompts have got their pages."""

    def run(state: State) -> State:
        return feed(*allocate_prompt_pages(target, state, _waiting(state)))

    if once or not is_paged(target):
        return free_pages(target, run(state))
    # The pool may not hold all the prompts at once.
    return free_pages(target, jax.lax.while_loop(lambda state: _waiting(state).any(), run, state))


def _waiting(state: State) -> jax.Array:
    return state.running & (state.progress.committed < state.requests.prompt_lengths)


def _feed_prompts(
    target: Target,
    drafter: Drafter | None,
    bitmask: jax.Array | None,
    width: int,
    chunks: int | None,
    state: State,
    ready: jax.Array,
) -> State:
    start, end = state.progress.committed, state.requests.prompt_lengths
    if chunks is not None:
        end = start + jnp.minimum(end - start, chunks * width)
    cache, state = feed_text(
        target,
        state.cache,
        state.text,
        start,
        jnp.where(ready, end, start),
        width,
        functools.partial(_after_chunk, drafter, bitmask),
        dataclasses.replace(state, cache=None),
        taps=taps_of(drafter),
        all_logits=_needs_prompt_logits(target, drafter, state),
    )
    return dataclasses.replace(state, cache=cache)


def _needs_prompt_logits(target: Target, drafter: Drafter | None, state: State) -> bool:
    """On a compute-bound target, prompt logits take longer than the few rounds that they save."""
    stated = DrafterCapabilities(drafter)
    if drafter is None or not stated.reads_prompt_logits:
        return False
    own = TargetCapabilities(target)
    costly = state.tree_budget is not None and own.skips_padding and not own._ignores_scored
    return not (costly and stated._can_spare_prompt_logits)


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
    return observe(drafter, state, seen)
