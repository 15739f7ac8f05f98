"""Reading and writing `req_to_token`, which maps a request's row and a position to a KV slot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import MAX_NODES, Arguments, is_traced, static_int
from specjax._util.indexing import Indices, ints, packed_bounds, take
from specjax._util.value_checks import check_ranges, check_values, wide_indices
from specjax.ops._pallas import slots as kernels
from specjax.ops._slots import load, read_checked_slots, store
from specjax.sglang import _pallas


def assign_req_to_token_pool(
    req_pool_indices: Indices,
    req_to_token: Indices,
    start_offset: Indices,
    end_offset: Indices,
    out_cache_loc: Indices,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `req_to_token` with new slots in each request's columns; in place if donated.

    Each request takes the next `end - start` values of `out_cache_loc`, even if its traced range
    leaves the table, so the requests after it still get their own.

    Args:
        req_pool_indices: integers [B], each request's row.
        req_to_token: integers [R, L].
        start_offset: integers [B], its first column.
        end_offset: integers [B], the column after its last.
        out_cache_loc: integers [T]. Surplus values are ignored.
    """
    slots = Arguments().indices("out_cache_loc", out_cache_loc, "T")
    check_values("out_cache_loc", out_cache_loc)
    ranges = req_pool_indices, start_offset, end_offset
    arrays = _parse_ranges(req_to_token, *ranges, len(slots), written=True)
    return dispatch(
        implementation, *arrays, slots, xla=_write_xla, ffi=_write_ffi, pallas=_write_pallas
    )


def assign_extend_cache_locs(
    req_pool_indices: Indices,
    req_to_token: Indices,
    start_offset: Indices,
    end_offset: Indices,
    *,
    size: int,
    implementation: Implementation = None,
) -> jax.Array:
    """The slots in each request's columns, joined with no padding between: [size], then -1.

    It is the reverse of `assign_req_to_token_pool`, and takes the same arrays.
    """
    size = static_int("size", size, 0)
    arrays = _parse_ranges(
        req_to_token, req_pool_indices, start_offset, end_offset, size, written=False
    )
    return dispatch(
        implementation,
        *arrays,
        xla=functools.partial(_read_xla, size=size),
        ffi=lambda *arrays: native.call("sglang_read_slots", ints(size), *arrays),
        pallas=functools.partial(_read_pallas, size=size),
    )


def assign_draft_cache_locs_contiguous(
    req_pool_indices: Indices,
    req_to_token: Indices,
    seq_lens: Indices,
    *,
    topk: int,
    num_steps: int,
    implementation: Implementation = None,
) -> jax.Array:
    """The draft model's slots, [B * K * D]. Branch k's step s is column `seq_lens + k * D + s`.

    Args:
        req_pool_indices: integers [B], each request's row.
        req_to_token: integers [R, L].
        seq_lens: integers [B], at most L - K * D.
    """
    table, rows, lengths = _parse_branches(
        req_to_token, req_pool_indices, seq_lens, topk, num_steps
    )
    size = topk * num_steps
    count = jnp.full_like(rows, size)
    return read_checked_slots(implementation, table, rows, lengths, count, size=size).ravel()


def build_draft_decode_metadata(
    req_to_token: Indices,
    req_pool_indices: Indices,
    seq_lens: Indices,
    *,
    topk: int,
    num_steps: int,
    implementation: Implementation = None,
) -> jax.Array:
    """A table [B * K, L] with a row for each branch: the request's slots, the branch's D, then -1.

    It takes the arrays of `assign_draft_cache_locs_contiguous`, but with the table first.
    """
    return dispatch(
        implementation,
        *_parse_branches(req_to_token, req_pool_indices, seq_lens, topk, num_steps),
        xla=functools.partial(_branch_rows_xla, topk=topk, steps=num_steps),
        ffi=functools.partial(_branch_rows_ffi, topk=topk, steps=num_steps),
        pallas=functools.partial(_pallas.branch_rows, topk=topk, steps=num_steps),
    )


def _parse_ranges(
    table: Indices, rows: Indices, start: Indices, end: Indices, size: int, *, written: bool
) -> tuple[jax.Array, ...]:
    arguments = Arguments()
    arrays = (
        arguments.indices("req_to_token", table, "R L"),
        arguments.indices("req_pool_indices", rows, "B"),
        arguments.indices("start_offset", start, "B"),
        arguments.indices("end_offset", end, "B"),
    )
    if not is_traced((rows, start, end)):
        names = "req_pool_indices", "start_offset:end_offset"
        start, end = wide_indices(start), wide_indices(end)
        check_ranges(names, arrays[0].shape, wide_indices(rows), start, end, written=written)
        if (total := (end - start).sum()) > size:
            name = "the length of out_cache_loc" if written else "size"
            raise ValueError(f"{name} must be at least the ranges' total, {total}, got {size}")
    return arrays


def _parse_branches(
    table: Indices, rows: Indices, lengths: Indices, topk: int, steps: int
) -> tuple[jax.Array, ...]:
    size = static_int("topk", topk, 1, MAX_NODES) * static_int("num_steps", steps, 1, MAX_NODES)
    arguments = Arguments()
    arrays = (
        arguments.indices("req_to_token", table, "R L"),
        arguments.indices("req_pool_indices", rows, "B"),
        arguments.indices("seq_lens", lengths, "B"),
    )
    height, width = arrays[0].shape
    if size > width:
        raise ValueError(f"req_to_token must have topk * num_steps = {size} columns, got {width}")
    check_values("req_pool_indices", rows, 0, height - 1)
    check_values("seq_lens", lengths, 0, width - size)
    return arrays


def _bounds(start: jax.Array, end: jax.Array, size: int) -> jax.Array:
    """Where each range begins among `size` packed entries, then where the last one ends."""
    lengths = jnp.where(end > start, end.astype(jnp.uint32) - start.astype(jnp.uint32), 0)
    return packed_bounds(lengths, size)


def _cells(
    rows: jax.Array, start: jax.Array, end: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """The row and column of each of `size` packed entries; the row is -1 after the last range."""
    bounds = _bounds(start, end, size)
    boundaries = jnp.zeros(size, jnp.int32).at[bounds[1:]].add(1, mode="drop")
    request = jnp.cumsum(boundaries, dtype=jnp.int32)
    step = jnp.arange(size, dtype=jnp.int32) - take(bounds, request)
    return take(rows, request), take(start, request) + step


@jax.jit
def _write_xla(
    table: jax.Array, rows: jax.Array, start: jax.Array, end: jax.Array, slots: jax.Array
) -> jax.Array:
    return store(table, *_cells(rows, start, end, len(slots)), slots)


def _write_ffi(table: jax.Array, *rest: jax.Array) -> jax.Array:
    return native.call("sglang_write_slots", ints(*table.shape), table, *rest, in_place={0: 0})


@jax.jit
def _write_pallas(
    table: jax.Array, rows: jax.Array, start: jax.Array, end: jax.Array, slots: jax.Array
) -> jax.Array:
    bounds = _bounds(start, end, len(slots))
    return kernels.write_ranges(table, rows, start, jnp.diff(bounds), bounds, slots=slots)


@functools.partial(jax.jit, static_argnames="size")
def _read_pallas(
    table: jax.Array, rows: jax.Array, start: jax.Array, end: jax.Array, size: int
) -> jax.Array:
    bounds = _bounds(start, end, size)
    return kernels.read_ranges(table, rows, start, jnp.diff(bounds), bounds, size=size)


@functools.partial(jax.jit, static_argnames="size")
def _read_xla(
    table: jax.Array, rows: jax.Array, start: jax.Array, end: jax.Array, size: int
) -> jax.Array:
    return load(table, *_cells(rows, start, end, size))


@functools.partial(jax.jit, static_argnames=("topk", "steps"))
def _branch_rows_xla(
    table: jax.Array, rows: jax.Array, lengths: jax.Array, topk: int, steps: int
) -> jax.Array:
    _, branch, column = jnp.indices((1, topk, table.shape[1]), jnp.int32, sparse=True)
    lengths = lengths[:, None, None]
    drafted = jnp.where((lengths >= 0) & (column - lengths < steps), column + branch * steps, -1)
    sources = jnp.where(column < lengths, column, drafted)
    return jax.lax.collapse(load(table, rows[:, None, None], sources), 0, 2)


def _branch_rows_ffi(
    table: jax.Array, rows: jax.Array, lengths: jax.Array, topk: int, steps: int
) -> jax.Array:
    result = ints(len(rows), topk, table.shape[1])
    branches = native.call(
        "sglang_branch_rows", result, table, rows, lengths, steps=np.int32(steps)
    )
    return jax.lax.collapse(branches, 0, 2)
