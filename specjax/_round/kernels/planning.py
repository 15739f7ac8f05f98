"""From a proposal to a block, in two kernels: the tree's size depends on the whole batch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import launch
from specjax._capabilities import TargetCapabilities
from specjax._drafting import chances_or_shares
from specjax._protocols import Block, Proposal, Target
from specjax._round.append import tokens_left
from specjax._round.kernels.views import fields, one_request, pace_scalars, with_scalars
from specjax._state.state import State
from specjax._state.tree_budget import TreeBudget, tree_sizes
from specjax._util.indexing import ints, within
from specjax.ops._pallas import tree

# Bools are stored one at a time, so several programs share a large tree's mask.
_NODES_OF_A_PROGRAM = 8


class _Sound(NamedTuple):
    """The screened trees, in rows of whole vectors. A dropped node has depth -1 and gain -1."""

    tokens: Ref
    parents: Ref
    depths: Ref
    gains: Ref  # the tokens that each node is expected to add; None without a pace


def screened(state: State, proposal: Proposal) -> Block:
    """`_screen.screened`."""
    return paced(None, dataclasses.replace(state, pace=None), proposal)[1]


def paced(
    target: Target | None, state: State, proposal: Proposal
) -> tuple[State, Block, jax.Array | None]:
    """`_screen.paced`."""
    sound, noted = _screen(state, proposal)
    block, size = _lay_out(target, state, sound, proposal.tokens.shape[1])
    pace = state.pace and dataclasses.replace(state.pace, **noted).running(block)
    return dataclasses.replace(state, pace=pace), block, size


def _screen(state: State, proposal: Proposal) -> tuple[_Sound, dict[str, Any]]:
    """A program for each request finds its sound nodes, and notes its first guesses."""
    (batch, nodes), pace = proposal.tokens.shape, state.pace

    def screen(b: jax.Array, given: Ref, drafts: Ref, sound: _Sound, noted: Ref) -> None:
        request, is_root = one_request(state, b, given), lanes.iota(nodes) == 0
        pending = lanes.read(request.text.at[b], request.lengths - 1)
        tokens = lanes.where(is_root, pending, lanes.load(drafts.tokens.at[b]))
        valid = is_root | (lanes.load(drafts.valid.at[b], 0) != 0)
        valid &= request.running & within(tokens, state.vocab_size)
        parents, valid, depths = tree.prune(lanes.load(drafts.parents.at[b]), valid, nodes)
        valid &= depths < jnp.minimum(tokens_left(request), state.max_depth + 1)
        depths = lanes.where(valid, depths, -1)
        for row, vector in zip(sound, (tokens, parents, depths), strict=False):
            lanes.store(row.at[b], vector)
        if pace is None:
            return
        stated = None if drafts.chances is None else lanes.load(drafts.chances.at[b], 0)
        chances, gains = _gains(with_scalars(pace, given), stated, depths)
        lanes.store(sound.gains.at[b], gains)
        lanes.store(noted["guesses"].at[b], lanes.where(depths == 1, tokens, -1))
        noted["confidence"][b] = jnp.minimum(lanes.where(depths == 1, chances, 0).sum(), 1)

    given = fields(state, "status", "lengths", "text")
    given |= fields(state.requests, "prompt_lengths", "budgets")
    rows, chances, gains, noted = ints(batch, lanes.rounded(nodes)), None, None, {}
    if pace is not None:
        given |= pace_scalars(pace)
        chances = None if proposal.chances is None else proposal.chances.astype(jnp.float32)
        gains = jax.ShapeDtypeStruct(rows.shape, jnp.float32)
        noted = {
            "guesses": ints(batch, nodes),
            "confidence": jax.ShapeDtypeStruct((batch,), jnp.float32),
        }
    drafts = dataclasses.replace(proposal, chances=chances, probs=None)
    outputs = _Sound(rows, rows, rows, gains), noted
    return launch(screen, batch, (given, drafts), outputs)


def _gains(
    pace: TreeBudget, stated: jax.Array | None, depths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each node's chance, and its gain, as in `Pace.choose`."""

    def share(depth: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        chances, gains, discount = carry
        level = depths == depth
        each = 1 / lanes.count(level).astype(jnp.float32)
        chances, gains = (
            lanes.where(level, each, chances),
            lanes.where(level, each * discount, gains),
        )
        return chances, gains, discount * pace.trust

    if stated is None:
        zeros = lanes.full(len(depths), jnp.float32(0))
        chances, gains, _ = lanes.loop(depths.max() + 1, share, (zeros, zeros, jnp.float32(1)))
    else:
        chances = chances_or_shares(stated, depths, depths >= 0)
        gains = lanes.where(depths == 0, 1, chances * pace.trust)
    return chances, lanes.where(depths >= 0, gains, -1)


def _lay_out(
    target: Target | None, state: State, sound: _Sound, nodes: int
) -> tuple[Block, jax.Array | None]:
    """Every program works out the batch's tree size for itself, and then writes a few nodes."""
    batch, parts, pace = len(state.status), -(-nodes // _NODES_OF_A_PROGRAM), state.pace
    sizes = (nodes,) if pace is None or target is None else tree_sizes(target, batch, nodes)
    skips_padding = TargetCapabilities(target).skips_padding

    def lay_out(program: jax.Array, given: Ref, sound: _Sound, block: Block, size: Ref) -> None:
        b, part = lanes.divide(program, parts)
        first, start = part * _NODES_OF_A_PROGRAM, given["committed"][b]
        limit = jnp.int32(nodes)
        if pace is not None:
            known = dataclasses.replace(with_scalars(pace, given), costs=given["costs"])
            limit, last = _choose(known, sound.gains, None if skips_padding else sizes, nodes)
        if size is not None:
            index = sum(lanes.where(last >= held, jnp.int32(1), 0) for held in sizes[:-1])
            lanes.when(program == 0, lambda: lanes.write(size, 0, index))
        lanes.when(first == 0, lambda: lanes.write(block.start, b, start))
        lanes.loop(
            jnp.minimum(nodes - first, _NODES_OF_A_PROGRAM),
            lambda i, _: _write_node(block, sound, b, first + i, start, limit),
        )

    given = fields(state, "committed")
    if pace is not None:
        given |= pace_scalars(pace) | fields(pace, "costs")
    each: Ref = ints(batch, nodes)
    valid, visible = (jax.ShapeDtypeStruct((batch,) + (nodes,) * rank, bool) for rank in (1, 2))
    shapes: Ref = each, ints(batch), each, each, valid, visible
    outputs = Block(*shapes), ints(1) if len(sizes) > 1 else None
    block, size = launch(lay_out, batch * parts, (given, sound), outputs)
    return block, None if size is None else size[0]


def _choose(
    pace: TreeBudget, gains: Ref, sizes: tuple[int, ...] | None, nodes: int
) -> tuple[jax.Array, jax.Array]:
    """How many leading nodes to run, as in `Pace.choose`, and the last of them that is valid.

    Without `sizes`, every size can be run, at the cost of its valid nodes.
    """
    batch, node = gains.shape[0], lanes.iota(nodes)
    choices = nodes if sizes is None else len(sizes)

    def size_of(choice: jax.Array) -> jax.Array:
        if sizes is None:
            return choice + 1
        return jnp.int32(sum(lanes.where(choice == i, size, 0) for i, size in enumerate(sizes)))

    def add(b: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        row = lanes.load(gains.at[b])
        return totals[0] + jnp.maximum(row, 0), lanes.where(row >= 0, totals[1] + 1, totals[1])

    zeros = lanes.full(nodes, jnp.float32(0)), lanes.full(nodes, jnp.int32(0))
    gain, valid = lanes.loop(batch, add, zeros)

    def compare(choice: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        size = size_of(choice)
        rows = lanes.where(node < size, valid, 0).sum() if sizes is None else batch * size
        rate = lanes.where(node < size, gain, 0).sum() / pace.cost(rows, size)
        return lanes.where(rate > best[1], choice, best[0]), jnp.maximum(rate, best[1])

    best, _ = lanes.loop(choices, compare, (jnp.int32(0), jnp.float32(-1)))
    size = size_of(pace.or_probe(best, choices))
    return size, lanes.last((valid > 0) & (node < size))


def _write_node(
    block: Block, sound: _Sound, b: jax.Array, node: jax.Array, start: jax.Array, limit: jax.Array
) -> None:
    refs: Ref = block
    depth = sound.depths[b, node]
    valid = (depth >= 0) & (node < limit)
    parent = lanes.where(valid, sound.parents[b, node], -1)
    refs.tokens[b, node] = lanes.where(valid, sound.tokens[b, node], 0)
    refs.positions[b, node] = lanes.where(valid, start + depth, start)
    refs.parents[b, node] = parent
    refs.valid[b, node] = valid

    def clear(other: jax.Array, _: None) -> None:
        refs.visible[b, node, other] = other == node

    def mark(_: jax.Array, ancestor: jax.Array) -> jax.Array:
        refs.visible[b, node, ancestor] = jnp.bool(True)
        return sound.parents[b, ancestor]

    lanes.loop(refs.visible.shape[2], clear)
    lanes.loop(lanes.where(valid, depth, 0), mark, parent)
