"""Chunked prefill: runs the prompts, and emits each request's first token."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from specjax._capabilities import DrafterCapabilities, TargetCapabilities
from specjax._drafting import taps_of
from specjax._protocols import Drafter, Pass, Target, text_at
from specjax._round.append import append_tokens, update_constraint_and_logprobs
from specjax._round.draft import observe
from specjax._round.logits import NodeLogits
from specjax._round.paging import allocate_prompt_pages, free_pages
from specjax._sharding.mesh import has_rows, per_shard
from specjax._state.state import State
from specjax._targets import Chunk, chain, chunk_width, feed_text, is_paged, whole_path
from specjax._util.devices import on_cpu
from specjax._util.indexing import slice_row

# Every request's cache ends in a chunk's worth of spare slots: at most this part of its capacity.
_CAPACITY_PER_ROW_CHUNK = 4
# A pass of fewer tokens than this takes as long, since it reads all the weights.
_CPU_FREE_TOKENS, _ACCELERATOR_FREE_TOKENS = 16, 256


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def prefill(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: jax.Array | None,
    chunks: int | None = None,
    ends: jax.Array | None = None,
) -> State:
    """Runs the waiting prompts side by side, in passes of the batch's shape.

    Args:
        chunks: the most passes for each prompt.
        ends: int32 [B], where each stops. With it, those that get no pages are left waiting too.
    """
    batch, capacity = state.text.shape
    width = chunk_width(target, batch, capacity, state.requests.rule._by_probability)
    feed = functools.partial(_feed_prompts, target, drafter, bitmask, width, chunks)
    return _as_pages_allow(target, feed, state, ends)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def prefill_by_row(
    target: Target,
    drafter: Drafter | None,
    state: State,
    bitmask: jax.Array | None,
    chunks: int | None = None,
    ends: jax.Array | None = None,
) -> State:
    """Like `prefill`, but takes each request out of the state and runs it as a batch of one."""
    batch, capacity = state.text.shape
    width = widest_chunk(target, drafter, batch, capacity, state.requests.rule._by_probability)

    def feed_first(ends: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, ready = carry
        row, (leaves, structure) = jnp.argmax(ready), jax.tree.flatten(state)
        pairs = zip(leaves, has_rows(state), strict=True)
        parts = [(leaf, has_own and leaf.shape[0] == batch) for leaf, has_own in pairs]
        own_leaves = [slice_row(leaf, row) if split else leaf for leaf, split in parts]
        alone = jax.tree.unflatten(structure, own_leaves)
        own_bitmask, own_end = slice_row((bitmask, ends), row)
        alone = _feed_prompts(target, drafter, own_bitmask, width, chunks, alone, own_end)
        leaves = [
            jax.lax.dynamic_update_slice_in_dim(leaf, own, row, 0) if split else own
            for (leaf, split), own in zip(parts, jax.tree.leaves(alone), strict=True)
        ]
        return jax.tree.unflatten(structure, leaves), ready.at[row].set(False)

    def feed(state: State, ends: jax.Array) -> State:
        carry, body = (state, ends > state.progress.committed), functools.partial(feed_first, ends)
        return jax.lax.while_loop(lambda carry: carry[1].any(), body, carry)[0]

    return _as_pages_allow(target, feed, state, ends)


def can_prefill_by_row(target: Target, drafter: Drafter | None) -> bool:
    """And whether that may save anything: the CPU's kernels skip the other rows' padding."""
    own = TargetCapabilities(target)
    separable = drafter is None or DrafterCapabilities(drafter)._separable_rows
    return separable and own._separable_rows and not (on_cpu() and own.skips_padding)


def admits_by_row(target: Target, drafter: Drafter | None) -> bool:
    """Whether a prompt that comes among running requests is always prefilled alone."""
    return can_prefill_by_row(target, drafter) and not on_cpu()


def is_cheaper_by_row(
    target: Target, drafter: Drafter | None, state: State, ends: jax.Array
) -> jax.Array | bool:
    """Whether `prefill_by_row` would run fewer tokens than `prefill`, padding included."""
    if not can_prefill_by_row(target, drafter):
        return False
    (batch, capacity), left = state.text.shape, ends - state.progress.committed
    free = _CPU_FREE_TOKENS if on_cpu() else _ACCELERATOR_FREE_TOKENS
    alone = widest_chunk(target, drafter, batch, capacity, isolated=False)
    together = chunk_width(target, batch, capacity, isolated=False)
    by_row = (-(-left // alone)).sum() * max(alone, free)
    return by_row < -(-left.max() // together) * max(together * batch, free)


def widest_chunk(
    target: Target, drafter: Drafter | None, batch: int, capacity: int, isolated: bool
) -> int:
    """That of a request which is prefilled alone, where it can be, and else the batch's."""
    width = chunk_width(target, batch, capacity, isolated)
    if not can_prefill_by_row(target, drafter):
        return width
    alone = chunk_width(target, 1, capacity, isolated)
    return max(width, min(alone, capacity // _CAPACITY_PER_ROW_CHUNK))


def _as_pages_allow(
    target: Target, feed: Callable[[State, jax.Array], State], state: State, ends: jax.Array | None
) -> State:
    """Calls `feed` with the `ends`, or `committed` for a request that has got no pages."""

    def run(state: State) -> State:
        committed, own = state.progress.committed, state.requests.prompt_lengths
        own = own if ends is None else ends
        state, ready = allocate_prompt_pages(target, state, state.waiting & (own > committed))
        return feed(state, jnp.where(ready, own, committed))

    if ends is not None or not is_paged(target):
        return free_pages(target, run(state))
    # The pool may not hold all the prompts at once.
    return free_pages(target, jax.lax.while_loop(lambda state: state.waiting.any(), run, state))


def _feed_prompts(
    target: Target,
    drafter: Drafter | None,
    bitmask: jax.Array | None,
    width: int,
    chunks: int | None,
    state: State,
    end: jax.Array,
) -> State:
    start = state.progress.committed
    if chunks is not None:
        end = start + jnp.minimum(end - start, chunks * width)
    cache, state = feed_text(
        target,
        state.cache,
        state.text,
        start,
        end,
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
