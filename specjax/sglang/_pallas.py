"""GPU kernels for SGLang's layouts, made of the same loops as those of `ops`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import Padded, launch, padded
from specjax._util.indexing import within
from specjax.ops._pallas import slots, tree
from specjax.sglang._expand import count_candidates
from specjax.sglang._masks import MAX_LENGTH

Vectors = tuple[jax.Array, ...]


def _store_indices(b: jax.Array, refs: Ref, length: jax.Array, nodes: int, fields: Vectors) -> None:
    """Positions, flat indices and links, from the lanes of depths and links."""
    depths, *links = fields
    positions = lanes.where(within(length, MAX_LENGTH + 1), length + depths, -1)
    for ref, vector in zip(refs, (positions, b * nodes + lanes.iota(nodes), *links), strict=True):
        lanes.store(ref.at[b], vector)


@functools.partial(jax.jit, static_argnames=("topk", "depth"))
def build_tree(
    frontiers: jax.Array, selected: jax.Array, lengths: jax.Array, topk: int, depth: int
) -> tuple[jax.Array, ...]:
    batch, nodes = len(selected), selected.shape[1] + 1

    def sglang_build_tree(
        b: jax.Array, frontiers: Ref, selected: Ref, lengths: Ref, mask: Ref, indices: Ref
    ) -> None:
        every_node, ids = lanes.iota(nodes), lanes.load(selected.at[b])
        is_draft = (every_node > 0) & (every_node < nodes)

        def find_parent(node: jax.Array, parents: jax.Array) -> jax.Array:
            own = lanes.at(ids, node)
            wanted = lanes.read(frontiers.at[b], lanes.divide(own, topk)[0])
            parent = lanes.where(own < topk, 0, lanes.first(is_draft & (ids == wanted)))
            is_candidate = within(own, count_candidates(topk, depth))
            return lanes.put(parents, node, lanes.where(is_candidate, parent, -1))

        parents = lanes.loop(nodes, find_parent, lanes.full(nodes, -1))

        # Every node sees the root, even an orphan, so the walk up leaves the root out.
        def mark(node: jax.Array, depths: jax.Array) -> jax.Array:
            seen, length = tree.climb(lanes.where(parents > 0, parents, -1), node, depth)
            lanes.store(mask.at[b, node], seen | (every_node == 0))
            return lanes.put(depths, node, lanes.where(node > 0, length, 0))

        depths = lanes.loop(nodes, mark, lanes.full(nodes, 0))
        _store_indices(b, indices, lengths[b], nodes, (depths, *tree.link(parents, nodes)))

    by_node = padded(jnp.pad(selected, ((0, 0), (1, 0)), constant_values=-1))
    outputs = Padded((batch, nodes, nodes), bool), [Padded((batch, nodes))] * 4
    mask, (positions, *rest) = launch(
        sglang_build_tree, batch, (frontiers, by_node, lengths), outputs
    )
    return mask, positions.ravel(), *rest


@jax.jit
def reconstruct(blocks: jax.Array, lengths: jax.Array) -> tuple[jax.Array, ...]:
    batch, nodes, _ = blocks.shape

    def sglang_reconstruct(b: jax.Array, blocks: Ref, lengths: Ref, indices: Ref) -> None:
        def scan_row(step: jax.Array, fields: Vectors) -> Vectors:
            node = nodes - 1 - step
            seen = tree.seen_before(blocks.at[b], node)
            return (
                lanes.put(fields[0], node, lanes.count(seen)),
                lanes.where(seen, node, fields[1]),
                lanes.put(fields[2], node, lanes.last(seen)),
            )

        depths, first_child, parents = lanes.loop(nodes, scan_row, (lanes.full(nodes, -1),) * 3)
        fields = depths, first_child, tree.link(parents, nodes)[1]
        _store_indices(b, indices, lengths[b], nodes, fields)

    inputs, outputs = (padded(blocks, False), lengths), ([Padded((batch, nodes))] * 4,)
    ((positions, *rest),) = launch(sglang_reconstruct, batch, inputs, outputs)
    return positions.ravel(), *rest


@functools.partial(jax.jit, static_argnames="width")
def accept_index(*arrays: jax.Array, width: int) -> jax.Array:
    """Each path's flat indices [B, width], from candidates, flat indices, links and targets."""
    *fields, target = arrays
    batch, nodes = target.shape

    def sglang_verify(b: jax.Array, fields: Ref, target: Ref, accepted: Ref) -> None:
        tokens, flat_index, first_child, next_sibling = (lanes.load(ref.at[b]) for ref in fields)
        is_node = lanes.iota(nodes) < nodes

        def matching_child(node: jax.Array, token: jax.Array) -> jax.Array:
            matches = lanes.where(is_node & (tokens == token), jnp.int32(1), 0)
            # The step count ends the search if the siblings form a cycle.
            child, _ = jax.lax.while_loop(
                lambda carry: (lanes.at(matches, carry[0]) == 0) & (carry[1] < nodes),
                lambda carry: (lanes.at(next_sibling, carry[0]), carry[1] + 1),
                (lanes.at(first_child, node), jnp.int32(0)),
            )
            return lanes.where(lanes.at(matches, child) > 0, child, -1)

        def descend(carry: Any) -> Any:
            node, flat, count, path = carry
            child = matching_child(node, target[flat])
            return child, lanes.at(flat_index, child), count + 1, lanes.put(path, count, flat)

        *_, path = jax.lax.while_loop(
            lambda carry: within(carry[1], batch * nodes) & (carry[2] < width),
            descend,
            (jnp.int32(0), lanes.at(flat_index, 0), jnp.int32(0), lanes.full(width, -1)),
        )
        lanes.store(accepted.at[b], path)

    inputs = [padded(field) for field in fields], target.ravel()
    return launch(sglang_verify, batch, inputs, (Padded((batch, width)),))[0]


@functools.partial(jax.jit, static_argnames=("topk", "steps"))
def branch_rows(
    table: jax.Array, rows: jax.Array, lengths: jax.Array, topk: int, steps: int
) -> jax.Array:
    width = table.shape[1]

    def sglang_branch_rows(
        program: jax.Array, table: Ref, rows: Ref, lengths: Ref, branches: Ref
    ) -> None:
        b, branch = lanes.divide(program, topk)
        row, length, own = rows[b], lengths[b], branches.at[program]
        committed, zero = length.clip(0, width), jnp.int32(0)
        drafted = lanes.where(length < 0, 0, jnp.minimum(steps, width - committed))
        slots.read_range(table, row, zero, committed, own, zero)
        slots.read_range(table, row, committed + branch * steps, drafted, own, committed)

    blank = jnp.full((len(rows) * topk, width), -1, jnp.int32)
    return launch(sglang_branch_rows, len(blank), (table, rows, lengths), (blank,))[0]


@functools.partial(jax.jit, static_argnames="size")
def accepted_slots(index: jax.Array, slots: jax.Array, size: int) -> jax.Array:
    """The index is flat, so a program takes 128 entries and not a request."""

    def sglang_accepted_slots(program: jax.Array, index: Ref, slots: Ref, packed: Ref) -> None:
        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            return total + lanes.count(lanes.load_window(index, step * LANES) >= 0)

        entries = lanes.load_window(index, program * LANES)

        def append(lane: jax.Array, place: jax.Array) -> jax.Array:
            packed[place] = lanes.read(slots, lanes.at(entries, lane))
            return place + 1

        lanes.each(entries >= 0, append, lanes.loop(program, add, jnp.int32(0)))

    index, blank = padded(index), jnp.full(size, -1, jnp.int32)
    return launch(sglang_accepted_slots, len(index) // LANES, (index, slots), (blank,))[0]


@jax.jit
def rotate(tokens: jax.Array, *segments: jax.Array) -> jax.Array:
    """Traced segments may overlap, so a program takes 128 entries and tries every request."""
    size, batch = len(tokens), len(segments[0])

    def sglang_rotate(program: jax.Array, tokens: Ref, segments: Ref, rotated: Ref) -> None:
        origin = program * LANES
        index = origin + lanes.iota(LANES)
        old, following = (lanes.load_window(tokens, origin + step) for step in (0, 1))

        def shift(b: jax.Array, result: jax.Array) -> jax.Array:
            start, count, new, at = (field[b] for field in segments)
            end = lanes.where(
                (start >= 0) & (count > 0) & (count <= size - start), start + count, 0
            )
            shifted = lanes.where(index == at, new, lanes.where(index + 1 < end, following, old))
            return lanes.where((start <= index) & (index < end), shifted, result)

        rotated[lanes.window(origin)] = lanes.loop(batch, shift, old)

    inputs = jnp.pad(padded(tokens), (0, 1)), segments
    return launch(sglang_rotate, -(-size // LANES), inputs, (Padded((size,)),))[0]
