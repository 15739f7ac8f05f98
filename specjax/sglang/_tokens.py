"""What follows verification: the next root, the slots to keep and the draft model's input."""

import functools

import jax
import jax.numpy as jnp

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import Arguments, is_traced, static_int
from specjax._util.indexing import Indices, ints, take
from specjax._util.value_checks import check_disjoint, check_values, wide_indices
from specjax.ops._tokens import last_tokens
from specjax.sglang import _pallas


def fill_bonus_tokens(
    accept_tokens: Indices, accept_lens: Indices, *, implementation: Implementation = None
) -> jax.Array:
    """Each request's last accepted token, [B].

    Args:
        accept_tokens: integers [B, S].
        accept_lens: integers [B], from 1 to S: `accept_token_num` *plus one*.
    """
    arguments = Arguments()
    tokens = arguments.indices("accept_tokens", accept_tokens, "B S")
    count = arguments.indices("accept_lens", accept_lens, "B")
    check_values("accept_lens", accept_lens, 1, tokens.shape[1])
    return last_tokens(implementation, tokens, count)


def fill_accept_out_cache_loc(
    accept_index: Indices,
    out_cache_loc: Indices,
    *,
    size: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The slots of the accepted nodes, joined with no padding between requests, then -1.

    Args:
        accept_index: integers [B, S], or the same flat. Every negative entry is skipped.
        out_cache_loc: integers [T], the slot at each flat index.
        size: the length of the result; by default, and at least, B * S.
    """
    arguments = Arguments()
    shape = "B*S" if jnp.asarray(accept_index).ndim == 1 else "B S"
    index = arguments.indices("accept_index", accept_index, shape).ravel()
    slots = arguments.indices("out_cache_loc", out_cache_loc, "T")
    if not is_traced(accept_index):
        check_values("accept_index", wide_indices(accept_index).clip(-1), -1, len(slots) - 1)
    length = len(index) if size is None else static_int("size", size, len(index))
    return dispatch(
        implementation,
        index,
        slots,
        xla=functools.partial(_accepted_xla, size=length),
        ffi=lambda *arrays: native.call("sglang_accepted_slots", ints(length), *arrays),
        pallas=functools.partial(_pallas.accepted_slots, size=length),
    )


def rotate_input_ids(
    input_ids: Indices,
    extend_start_loc: Indices,
    extend_seq_lens: Indices,
    topk_index: Indices,
    select_index: Indices | None = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `input_ids` with each request's segment shifted left and one new token stored in it.

    It is a shift, not a rotation: if the new token goes elsewhere, the last entry keeps its value.

    Args:
        input_ids: integers [T].
        extend_start_loc: integers [B], where each segment begins.
        extend_seq_lens: integers [B], its length. An empty segment does nothing.
        topk_index: integers [B], the new tokens.
        select_index: integers [B], where in `input_ids` each goes; by default its segment's end.
    """
    arguments = Arguments()
    tokens = arguments.indices("input_ids", input_ids, "T")
    start = arguments.indices("extend_start_loc", extend_start_loc, "B")
    count = arguments.indices("extend_seq_lens", extend_seq_lens, "B")
    new = arguments.indices("topk_index", topk_index, "B")
    if select_index is None:
        at = start + count - 1
    else:
        at = arguments.indices("select_index", select_index, "B")
    if not is_traced((extend_start_loc, extend_seq_lens)):
        _check_segments(len(tokens), extend_start_loc, extend_seq_lens, select_index)
    return dispatch(
        implementation,
        tokens,
        start,
        count,
        new,
        at,
        xla=_rotate_xla,
        ffi=_rotate_ffi,
        pallas=_pallas.rotate,
    )


def _check_segments(size: int, start: Indices, count: Indices, at: Indices | None) -> None:
    check_values("extend_seq_lens", count, 0, size)
    start = wide_indices(start)
    end = start + wide_indices(count)
    used = start < end
    check_values("extend_start_loc", start[used], 0, size - 1)
    check_values("extend_start_loc + extend_seq_lens", end[used], 0, size)
    check_disjoint("the segments of input_ids", start, end)
    if at is None or is_traced(at):
        return
    at = wide_indices(at)
    if (outside := used & ((at < start) | (at >= end))).any():
        b = outside.argmax()
        raise ValueError(
            f"select_index must lie in its request's segment, {start[b]}:{end[b]}, got {at[b]}"
        )


@functools.partial(jax.jit, static_argnames="size")
def _accepted_xla(index: jax.Array, slots: jax.Array, size: int) -> jax.Array:
    kept = index >= 0
    places = jnp.where(kept, jnp.cumsum(kept, dtype=jnp.int32) - 1, size)
    return jnp.full(size, -1, jnp.int32).at[places].set(take(slots, index), mode="drop")


@jax.jit
def _rotate_xla(
    tokens: jax.Array, start: jax.Array, count: jax.Array, new: jax.Array, at: jax.Array
) -> jax.Array:
    index = jnp.arange(len(tokens), dtype=jnp.int32)
    fits = (start >= 0) & (count > 0) & (count <= len(tokens) - start)
    end = jnp.where(fits, start + count, 0)
    covers = (start[None] <= index[:, None]) & (index[:, None] < end[None])
    request = jax.lax.broadcasted_iota(jnp.int32, covers.shape, 1)
    owner = jnp.where(covers, request, -1).max(axis=1, initial=-1)
    shifted = jnp.where(index + 1 < take(end, owner), jnp.roll(tokens, -1), tokens)
    return jnp.where(index == take(at, owner), take(new, owner), shifted)


def _rotate_ffi(tokens: jax.Array, *rest: jax.Array) -> jax.Array:
    return native.call("sglang_rotate", ints(len(tokens)), tokens, *rest)
