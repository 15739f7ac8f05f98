"""Reading and writing ranges of a slot table."""

import functools

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch, padded
from specjax._util.indexing import ints, within


def read_range(
    table: Ref, row: jax.Array, start: jax.Array, count: jax.Array, slots: Ref, offset: jax.Array
) -> None:
    """Copies `count` columns of a row to `slots[offset:]`, skipping those outside the table."""
    skipped, size = lanes.overlap(start, count, table.shape[1])
    lanes.when(
        within(row, table.shape[0]),
        lambda: lanes.copy(slots, offset + skipped, table.at[row], start + skipped, size),
    )


@functools.partial(jax.jit, static_argnames="size")
def read_ranges(table: jax.Array, *ranges: jax.Array, size: int) -> jax.Array:
    """int32 [size]: request b's `count[b]` slots from `offset[b]` on, and -1 elsewhere.

    Args:
        ranges: rows, start, count and offset, by request. The last two must be in range.
    """

    def read_slots(b: jax.Array, table: Ref, ranges: Ref, slots: Ref) -> None:
        row, start, count, offset = (field[b] for field in ranges)
        read_range(table, row, start, count, slots, offset)

    return launch(read_slots, len(ranges[0]), (table, ranges), (jnp.full(size, -1, jnp.int32),))[0]


@jax.jit
def write_ranges(
    table: jax.Array, rows: jax.Array, *spans: jax.Array, slots: jax.Array
) -> jax.Array:
    """The reverse of `read_ranges`, in place. Where ranges overlap, the later request wins."""

    def write_slots(b: jax.Array, rows: Ref, spans: Ref, slots: Ref, table: Ref) -> None:
        row = rows[b]

        def write(request: jax.Array) -> None:
            start, count, offset = (field[request] for field in spans)
            skipped, size = lanes.overlap(start, count, table.shape[1])
            lanes.copy(table.at[row], start + skipped, slots, offset + skipped, size)

        # Requests that share a row would race, so the first of them writes for all, in order.
        def visit(step: jax.Array, leader: jax.Array) -> jax.Array:
            origin = step * LANES
            shares = (lanes.load_window(rows, origin) == row) & within(row, table.shape[0])
            first = lanes.first(shares)
            leader = lanes.where((leader < 0) & (first >= 0), origin + first, leader)
            lanes.each(shares & (leader == b), lambda lane, _: write(origin + lane))
            return leader

        lanes.loop(rows.shape[0] // LANES, visit, jnp.int32(-1))

    return launch(write_slots, len(rows), (padded(rows), spans, slots), (table,))[0]


@functools.partial(jax.jit, static_argnames="size")
def read_slots(
    table: jax.Array, rows: jax.Array, start: jax.Array, count: jax.Array, size: int
) -> jax.Array:
    slots = read_ranges(table, rows, start, *_spans(count, size), size=len(rows) * size)
    return slots.reshape(len(rows), size)


@jax.jit
def write_slots(
    table: jax.Array, rows: jax.Array, start: jax.Array, count: jax.Array, slots: jax.Array
) -> jax.Array:
    return write_ranges(table, rows, start, *_spans(count, slots.shape[1]), slots=slots.ravel())


def _spans(count: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return count.clip(0, size), jnp.arange(len(count), dtype=jnp.int32) * size


@jax.jit
def accepted_slots(slots: jax.Array, path: jax.Array) -> jax.Array:
    def accepted_slots(b: jax.Array, slots: Ref, path: Ref, kept: Ref) -> None:
        def look_up(j: jax.Array, _: None) -> None:
            kept[b, j] = lanes.read(slots.at[b], path[b, j])

        lanes.loop(path.shape[1], look_up)

    return launch(accepted_slots, len(path), (slots, path), (ints(*path.shape),))[0]
