"""Moving entries of a dense KV cache in place.

A cache is seen as [B, planes, slots, row]. A request can have megabytes to move, so it gets one
program for each *tile*: the same few planes and columns of every slot.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch
from specjax._util.indexing import within

_LARGEST_TILE = 8 * LANES


class _Tiles(NamedTuple):
    """`down` x `across` tiles of `planes` x `columns` entries, which are whole vectors or one."""

    planes: int
    columns: int
    down: int
    across: int

    def locate(self, program: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A program's request, first plane and first column."""
        rest, column = lanes.divide(program, self.across)
        request, plane = lanes.divide(rest, self.down)
        return request, plane * self.planes, column * self.columns

    def move(self, program: jax.Array, to: Ref, slot: Any, source: Ref, source_slot: Any) -> None:
        b, plane, column = self.locate(program)
        if self.planes * self.columns == 1:
            to[b, plane, slot, column] = source[b, plane, source_slot, column]
            return
        planes, columns = lanes.window(plane, self.planes), lanes.window(column, self.columns)
        to[b, planes, slot, columns] = lanes.spread(source[b, planes, source_slot, columns])


def _tiles(cache: jax.Array) -> _Tiles:
    """The largest tiles that divide a slot exactly. Overlapping tiles would race."""
    _, planes, _, columns = cache.shape
    shapes = [(1, 1)] + [
        (height, width)
        for width in range(1, min(columns, _LARGEST_TILE) + 1)
        if columns % width == 0 and cache.dtype != bool  # Mosaic has no vectors of bool in memory
        for height in range(1, min(planes, _LARGEST_TILE // width) + 1)
        if planes % height == 0 and height * width % LANES == 0
    ]
    height, width = max(shapes, key=lambda shape: (math.prod(shape), shape[1]))
    return _Tiles(height, width, planes // height, columns // width)


def _in_planes(array: jax.Array, axis: int) -> jax.Array:
    shape = array.shape
    return array.reshape(
        shape[0], math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :])
    )


@functools.partial(jax.jit, static_argnames="axis")
def write_kv(cache: jax.Array, rows: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    planes, size = _in_planes(cache, axis), rows.shape[axis]
    tiles = _tiles(planes)

    def write_kv(program: jax.Array, rows: Ref, start: Ref, cache: Ref) -> None:
        first = start[tiles.locate(program)[0]]
        skipped, count = lanes.overlap(first, jnp.int32(size), cache.shape[2])
        lanes.loop(
            count, lambda t, _: tiles.move(program, cache, first + skipped + t, rows, skipped + t)
        )

    programs = len(cache) * tiles.down * tiles.across
    (planes,) = launch(write_kv, programs, (_in_planes(rows, axis), start), (planes,))
    return planes.reshape(cache.shape)


@functools.partial(jax.jit, static_argnames="axis")
def commit_kv(
    cache: jax.Array, start: jax.Array, path: jax.Array, count: jax.Array, axis: int
) -> jax.Array:
    if cache.size == 0:
        return cache
    planes = _in_planes(cache, axis)
    tiles, (batch, height, slots, width) = _tiles(planes), planes.shape

    def commit_kv(
        program: jax.Array, start: Ref, path: Ref, count: Ref, cache: Ref, saved: Ref
    ) -> None:
        b = tiles.locate(program)[0]
        root = start[b]

        def plan(j: jax.Array) -> tuple[jax.Array, jax.Array]:
            # A sum that overflows comes out negative, and so out of range.
            node = path[b, j]
            inside = within(root + node, slots) & within(root + j, slots)
            return root + node, inside & (node >= 0) & (node != j)

        def save(j: jax.Array, end: jax.Array) -> jax.Array:
            source, moves = plan(j)
            lanes.when(moves, lambda: tiles.move(program, saved, j, cache, source))
            return lanes.where(moves, j + 1, end)

        def restore(j: jax.Array, _: None) -> None:
            lanes.when(plan(j)[1], lambda: tiles.move(program, cache, root + j, saved, j))

        # A path may name any slots, so all are read first. A thread restores only what it saved.
        lanes.loop(lanes.loop(jnp.minimum(count[b], path.shape[1]), save, jnp.int32(0)), restore)

    saved = jax.ShapeDtypeStruct((batch, height, path.shape[1], width), cache.dtype)
    programs = batch * tiles.down * tiles.across
    planes, _ = launch(commit_kv, programs, (start, path, count), (planes, saved))
    return planes.reshape(cache.shape)
