"""Tree attention on a GPU, as flash-decoding through a block table.

The *rows* of a KV head are its nodes times its query heads. The *columns* of a request are its live
slots in order, from the oldest that a node sees to the end of the block. A program multiplies a
group of rows by one *split* of the columns, a tile at a time, and keeps a running softmax. XLA then
merges the splits.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.gpu import lanes, matrices
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch
from specjax._nn import block_table
from specjax._util.indexing import within
from specjax._util.masks import node_mask

TILE = 32  # columns, so that a row's mask for a tile is one int32
_MAX_DIM = 256
_PROGRAMS = 256  # about two for each multiprocessor of a large card
_MAX_SPLITS = 16
_MIN_SPLIT_TILES = 4


class Grid(NamedTuple):
    """Each KV head of each request has `splits` x `groups` programs of `rows` rows."""

    splits: int
    groups: int
    rows: int

    @classmethod
    def of(cls, kv_heads: int, rows: int, dim: int, slots: int) -> "Grid":
        """`kv_heads` counts those of the whole batch."""
        units = -(-rows // matrices.ROWS)
        groups = -(-units // (2 if dim <= 64 else 1))  # any more rows would spill registers
        useful = -(-slots // (TILE * _MIN_SPLIT_TILES))
        splits = min(-(-_PROGRAMS // (kv_heads * groups)), useful, _MAX_SPLITS)
        return cls(splits, groups, -(-units // groups) * matrices.ROWS)


class _Columns(NamedTuple):
    """Where a request's columns lie, and which of them each row sees. All are int32."""

    first_slot: Any  # [B]: of column 0
    root: Any  # [B]: the column of node 0
    end: Any  # [B, groups]: the group sees no column from this on
    first: Any  # [B, groups, rows]: the row sees the committed columns from this on
    tree_mask: Any  # [B, tiles, groups, rows]: a bit a column, from the tile before the root's


def can_read(cache: jax.Array, table: jax.Array | None, page_size: int) -> bool:
    """Whether the cache's dtype, head size and page size suit the tensor cores and whole loads."""
    dim = cache.shape[-1]
    return (
        cache.dtype in (jnp.bfloat16, jnp.float16)
        and dim % matrices.DEPTH == 0
        and dim <= _MAX_DIM
        and _run_length(cache, table, page_size) * dim % LANES == 0
    )


def _run_length(cache: jax.Array, table: jax.Array | None, page_size: int) -> int:
    """A tile is loaded in *runs* of this many slots, none of which crosses a page or the end."""
    return math.gcd(cache.shape[block_table.SLOT_AXIS] if table is None else page_size, TILE)


def attend(
    cache: jax.Array,
    table: jax.Array | None,
    page_size: int,
    layer: jax.Array,
    queries: jax.Array,
    start: jax.Array,
    behind: jax.Array,
    visible: jax.Array,
    live: jax.Array,
    scale: float,
) -> jax.Array:
    """float32 [B, T, heads, D], and zeros for a node that is not `live` [B, T].

    A node sees the `behind` [B, T] slots before `start` [B], and the nodes that are `visible` to
    it. A request with a live node must have room for all those slots.
    """
    (batch, nodes, heads, dim), kv_heads = queries.shape, cache.shape[3]
    slots, shared_by = block_table.slot_count(cache, table, page_size), heads // kv_heads
    grid = Grid.of(batch * kv_heads, nodes * shared_by, dim, slots)
    run = _run_length(cache, table, page_size)

    def by_row(x: jax.Array, axis: int) -> jax.Array:
        """Pads an axis of rows, and cuts it into groups."""
        widths = [(0, 0)] * x.ndim
        widths[axis] = 0, grid.groups * grid.rows - x.shape[axis]
        return jnp.pad(x, widths).reshape(*x.shape[:axis], *grid[1:], *x.shape[axis + 1 :])

    end, first, tree_mask = (columns := _columns(start, behind, visible, live, slots, run))[2:]
    end, first, tree_mask = (
        by_row(jnp.repeat(x, shared_by, -1), x.ndim - 1) for x in (end, first, tree_mask)
    )
    columns = columns._replace(end=end.max(-1), first=first, tree_mask=tree_mask)
    grouped = queries.astype(cache.dtype).reshape(batch, nodes, kv_heads, shared_by, dim)
    grouped = by_row(grouped.swapaxes(1, 2).reshape(batch, kv_heads, -1, dim), 2)

    per_row = jax.ShapeDtypeStruct((batch, kv_heads, *grid), jnp.float32)
    sums, best, totals = launch(
        functools.partial(_attention, page_size=page_size, run=run, scale=scale),
        math.prod(per_row.shape[:-1]),
        (cache, table, jnp.asarray(layer, jnp.int32).reshape(1), grouped, columns),
        (jax.ShapeDtypeStruct((*per_row.shape, dim), jnp.float32), per_row, per_row),
    )
    weights = jnp.exp2(best - best.max(2, keepdims=True))
    weights /= (weights * totals).sum(2, keepdims=True)
    # Written as a sum of slices, the merge fuses into what reads it.
    out = functools.reduce(jnp.add, jnp.unstack(sums * weights[..., None], axis=2))
    out = out.reshape(batch, kv_heads, -1, dim)[:, :, : nodes * shared_by]
    out = out.reshape(batch, kv_heads, nodes, shared_by, dim).swapaxes(1, 2)
    return jnp.where(live[..., None, None], out.reshape(queries.shape), 0)


def _columns(
    start: jax.Array, behind: jax.Array, visible: jax.Array, live: jax.Array, slots: int, run: int
) -> _Columns:
    """With an entry for each node, in place of each row or group. Column 0 starts a run."""
    nodes, farthest = visible.shape[-1], behind.max(1)
    oldest = (start - farthest) % slots
    root = farthest + oldest % run
    last = jnp.where(visible, jnp.arange(nodes, dtype=jnp.int32)[None, None], -1).max(-1)
    tiles = 1 + -(-(TILE - 1 + nodes) // TILE)
    node = jnp.arange(-TILE, (tiles - 1) * TILE, dtype=jnp.int32)[None] - root[:, None] % TILE
    seen = node_mask(visible, node[:, None]) & (node >= 0)[:, None]
    bits = np.int32(1) << np.arange(TILE, dtype=np.int32).reshape(1, 1, 1, TILE)
    words = jnp.where(seen.reshape(-1, nodes, tiles, TILE), bits, 0).sum(-1, dtype=jnp.int32)
    end = jnp.where(live, root[:, None] + last + 1, 0)
    return _Columns(oldest - oldest % run, root, end, root[:, None] - behind, words.mT)


def _attention(
    program: jax.Array,
    cache: Ref,
    table: Ref | None,
    layer: Ref,
    queries: Ref,
    columns: _Columns,
    sums: Ref,
    best: Ref,
    totals: Ref,
    *,
    page_size: int,
    run: int,
    scale: float,
) -> None:
    """Leaves each row's best score, in base 2, and relative to it the softmax's two sums."""
    from jax.experimental import pallas as pl

    _, kv_heads, splits, groups, rows, dim = sums.shape
    rest, group = lanes.divide(program, groups)
    rest, split = lanes.divide(rest, splits)
    b, head = lanes.divide(rest, kv_heads)
    layer, first_slot, root = layer[0], columns.first_slot[b], columns.root[b]
    tiles = _ceil_divide(columns.end[b, group], TILE)
    share = jnp.maximum(_ceil_divide(tiles, splits), _MIN_SPLIT_TILES)
    begin, end = split * share, jnp.minimum((split + 1) * share, tiles)
    last_run = jnp.maximum(jnp.minimum(end * TILE, columns.end[b, group]) - 1, 0) & -run
    slots = block_table.slot_count(cache, table, page_size)

    def fetch(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A tile's keys and then its values, and a bit for each column that has no page.

        Past the split's end it repeats the last run, so as to read no slot that is not live.
        """
        places, missing = [], jnp.int32(0)
        for column in range(0, TILE, run):
            slot = lanes.divide(first_slot + jnp.minimum(tile * TILE + column, last_run), slots)[1]
            if table is not None:
                entry, offset = lanes.divide(slot, page_size)
                page = table[b, entry]
                held = within(page, cache.shape[block_table.SLOT_AXIS] // page_size)
                slot = lanes.where(held, page, 0) * page_size + offset
                missing |= lanes.where(held, 0, np.uint32((2**run - 1) << column).view(np.int32))
            places.append(lanes.window(slot, run))
        row = b if table is None else 0
        runs = [cache.at[row, layer, kind, head, at] for kind in range(2) for at in places]
        return jax.lax.concatenate([matrices.load(each) for each in runs], 0), missing

    def prefetch(tile: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """A tile arrives during the arithmetic of the one before, if registers can hold it."""
        return fetch(tile) if dim <= 128 else None

    def with_shared_memory(*padded: Ref) -> None:
        own_queries, kv, weights = map(matrices.unpadded, padded)
        keys, values = (padded[1].at[i * TILE : (i + 1) * TILE, :dim] for i in range(2))
        own_queries[...] = matrices.load(queries.at[b, head, group])
        first = matrices.load_per_row(columns.first.at[b, group])

        def hide(scores: jax.Array, tile: jax.Array, missing: jax.Array) -> jax.Array:
            bit = matrices.column_numbers((rows, TILE))
            if table is not None:
                scores = jnp.where((missing >> bit) & 1 == 0, scores, jnp.nan)
            word = jnp.maximum(tile - lanes.divide(root, TILE)[0] + 1, 0)
            in_tree = matrices.load_per_row(columns.tree_mask.at[b, word, group])
            column = bit + tile * TILE
            seen = (column >= matrices.across(first, TILE)) & (column < root)
            seen |= (matrices.across(in_tree, TILE) >> bit) & 1 == 1
            return jnp.where(seen, scores, -jnp.inf)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            fetched, top, total, out = carry
            kv[...], missing = fetched or fetch(tile)
            following = prefetch(tile + 1)
            scores = matrices.full((rows, TILE), 0)
            scores = matrices.multiply_add(scores, own_queries, keys.transpose((1, 0)))
            scores = hide(scores * np.float32(scale * math.log2(math.e)), tile, missing)
            new_top = jnp.maximum(top, scores.max(1))
            decay = jnp.exp2(top - new_top)
            scores = jnp.exp2(scores - matrices.across(new_top, TILE))
            # Mosaic cannot turn a product's layout into an operand's in registers.
            matrices.store(weights, scores.astype(cache.dtype))
            out = matrices.multiply_add(out * matrices.across(decay, dim), weights, values)
            return following, new_top, total * decay + scores.sum(1), out

        # The best score starts finite, so that a row that sees nothing here gets zeros and not NaN.
        top = matrices.full((rows,), float(np.finfo(np.float32).min))
        carry = prefetch(begin), top, matrices.full((rows,), 0), matrices.full((rows, dim), 0)
        _, *results = lanes.loop(end - begin, lambda i, carry: add_tile(begin + i, carry), carry)
        for ref, result in zip((best, totals, sums), results, strict=True):
            matrices.store(ref.at[b, head, split, group], result)

    shapes = (rows, dim), (2 * TILE, dim), (rows, TILE)
    pl.run_scoped(with_shared_memory, *(matrices.shared(m, n, cache.dtype) for m, n in shapes))


def _ceil_divide(value: jax.Array, by: int) -> jax.Array:
    return lanes.divide(value + (by - 1), by)[0]
