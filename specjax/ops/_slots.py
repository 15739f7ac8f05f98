"""A slot table (SGLang's `req_to_token`): from a request's row and a position to a KV slot."""

import functools

import jax
import jax.numpy as jnp

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import Arguments, is_traced, static_int
from specjax._util.indexing import Indices, ints, take
from specjax._util.value_checks import check_ranges, check_values, wide_indices
from specjax.ops._pallas import slots as kernels


def write_slots(
    table: Indices,
    rows: Indices,
    start: Indices,
    slots: Indices,
    *,
    count: Indices | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Stores `slots[b, t]` at `table[rows[b], start[b] + t]`; in place if the table is donated.

    Ranges that leave the table or overlap raise if they are concrete. If they are traced, what
    falls outside is dropped and the later request wins.

    Args:
        table: integers [R, L].
        rows: integers [B], each request's row of the table.
        start: integers [B], its first position.
        slots: integers [B, T].
        count: integers [B], how many of its slots to store; by default all.
    """
    arguments = Arguments()
    checked_table = arguments.indices("table", table, "R L")
    checked_slots = arguments.indices("slots", slots, "B T")
    check_values("slots", slots)
    ranges = _parse_ranges(arguments, rows, start, count, written=True)
    return dispatch(
        implementation,
        checked_table,
        *ranges,
        checked_slots,
        xla=_write_xla,
        ffi=_write_ffi,
        pallas=kernels.write_slots,
    )


def read_slots(
    table: Indices,
    rows: Indices,
    start: Indices,
    *,
    size: int,
    count: Indices | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`table[rows[b], start[b] + t]` as int32 [B, size], with -1 after the count.

    A range that leaves the table raises if it is concrete, and reads -1 there if it is traced.

    Args:
        table: integers [R, L].
        rows: integers [B], each request's row of the table.
        start: integers [B], its first position.
        size: the most positions to read.
        count: integers [B], how many to read; by default `size`.
    """
    arguments = Arguments(T=static_int("size", size, 0))
    table = arguments.indices("table", table, "R L")
    ranges = _parse_ranges(arguments, rows, start, count, written=False)
    return read_checked_slots(implementation, table, *ranges, size=size)


def accepted_slots(
    slots: Indices, path: Indices, *, implementation: Implementation = None
) -> jax.Array:
    """The slots of the accepted nodes, int32 [B, A], with -1 where the path has none.

    They are the sources of a commit. Its destinations are the first slots, so the two overlap:
    read every source before writing.

    Args:
        slots: integers [B, N], the slot of each node.
        path: integers [B, A], from `verify_greedy`.
    """
    arguments = Arguments()
    slots = arguments.indices("slots", slots, "B N")
    nodes = arguments.indices("path", path, "B A")
    check_values("path", path, -1, slots.shape[1] - 1)
    return dispatch(
        implementation, slots, nodes, xla=take, ffi=_take_ffi, pallas=kernels.accepted_slots
    )


def _parse_ranges(
    arguments: Arguments, rows: Indices, start: Indices, count: Indices | None, *, written: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    height, width, size = (arguments.sizes[axis] for axis in "RLT")
    checked = arguments.indices("rows", rows, "B"), arguments.indices("start", start, "B")
    if count is None:
        count = [size] * arguments.sizes["B"]
    checked_count = arguments.indices("count", count, "B")
    check_values("count", count, 0, size)
    if not is_traced((rows, start, count)):
        first = wide_indices(start)
        names = "rows", "start:start + count"
        end = first + wide_indices(count)
        check_ranges(names, (height, width), wide_indices(rows), first, end, written=written)
    return *checked, checked_count


def read_checked_slots(implementation: Implementation, *arrays: jax.Array, size: int) -> jax.Array:
    """`read_slots` for a table, rows, starts and counts that have been checked."""
    return dispatch(
        implementation,
        *arrays,
        xla=functools.partial(_read_xla, size=size),
        ffi=functools.partial(_read_ffi, size=size),
        pallas=functools.partial(kernels.read_slots, size=size),
    )


def load(table: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """`table[rows, columns]`, or -1 outside the table."""
    if table.size == 0:
        return jnp.full(jnp.broadcast_shapes(rows.shape, columns.shape), -1, jnp.int32)
    return table.at[rows, columns].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def store(table: jax.Array, rows: jax.Array, columns: jax.Array, values: jax.Array) -> jax.Array:
    """Sets `table[rows, columns]`, dropping what is outside. The later of two writes wins."""
    if table.size == 0 or values.size == 0:
        return table
    # A scatter may keep any of its duplicates, so first find the last write to each cell.
    at = rows, columns
    order = jnp.arange(values.size, dtype=jnp.int32).reshape(values.shape)
    table = table.at[at].set(0, mode="drop", wrap_negative_indices=False)
    table = table.at[at].max(order, mode="drop", wrap_negative_indices=False)
    winners = values.ravel()[load(table, rows, columns)]
    return table.at[at].set(winners, mode="drop", wrap_negative_indices=False)


def _columns(start: jax.Array, count: jax.Array, size: int) -> jax.Array:
    step = jnp.arange(size, dtype=jnp.int32)[None]
    return jnp.where(step < count[:, None], start[:, None] + step, -1)


@jax.jit
def _write_xla(
    table: jax.Array, rows: jax.Array, start: jax.Array, count: jax.Array, slots: jax.Array
) -> jax.Array:
    return store(table, rows[:, None], _columns(start, count, slots.shape[1]), slots)


@functools.partial(jax.jit, static_argnames="size")
def _read_xla(
    table: jax.Array, rows: jax.Array, start: jax.Array, count: jax.Array, size: int
) -> jax.Array:
    return load(table, rows[:, None], _columns(start, count, size))


def _write_ffi(table: jax.Array, *rest: jax.Array) -> jax.Array:
    return native.call("write_slots", ints(*table.shape), table, *rest, in_place={0: 0})


def _read_ffi(table: jax.Array, rows: jax.Array, *rest: jax.Array, size: int) -> jax.Array:
    return native.call("read_slots", ints(len(rows), size), table, rows, *rest)


def _take_ffi(slots: jax.Array, path: jax.Array) -> jax.Array:
    return native.call("accepted_slots", ints(*path.shape), slots, path)
