"""A sound call of each operation that has a GPU kernel, to compile it and to time it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops, sglang
from specjax._sampling import ranking
from specjax._sampling.draw import draw as draw_with_noise
from specjax._sampling.noise import Noise
from specjax._sampling.options import Sampling, parse_sampling


class Size(NamedTuple):
    batch: int
    nodes: int
    topk: int
    depth: int
    vocabulary: int
    slots: int
    heads: tuple[int, ...]  # a cache's axes between the requests and the slots
    head_size: int


SIZES = {
    "small": Size(2, 5, 2, 2, 50, 16, (1,), 3),
    "usual": Size(8, 32, 4, 6, 49_152, 512, (32, 2, 5), 64),
    "large": Size(256, 1024, 8, 32, 151_669, 8192, (36, 2, 8), 128),
}


class Case(NamedTuple):
    function: Callable  # takes the arrays, and `implementation=`
    arrays: tuple
    updates: int | None = None  # which array comes back, in place if it is donated


def blank(dtype, *shape):
    """Zeros that take no memory, since a large cache is only ever compiled for."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def truncate(tokens, count, path, *limits, **options):
    return ops.truncate(ops.Accepted(tokens, count, path), *limits, **options)


def top_k(logits, live, **options):
    return ranking.top_k(logits, 6, live, **options)


def draw(logits, seeds, top_k, positions, implementation=None):
    sampling = parse_sampling(Sampling(0.8, top_k, 0.9), len(logits), logits.shape[-1], True)
    noise = Noise(seeds.astype(np.uint32), jax.tree.map(jnp.asarray, sampling))
    return draw_with_noise(logits, noise, positions, positions >= 0, implementation)


def kernel_cases(size):
    """By the operation's name. Every tree is a heap, and its leftmost path is accepted."""
    batch, nodes, topk, depth, vocabulary, slots, heads, head_size = SIZES[size]
    width, node = depth + 1, np.arange(nodes, dtype=np.int32)

    def each(value):
        return np.broadcast_to(np.asarray(value, np.int32), (batch, *np.shape(value)))

    def case(function, *arrays, updates=None, **static):
        return Case(functools.partial(function, **static), arrays, updates)

    parents, tokens = each((node - 1) // topk), each(node)
    first_child = each(np.where(node * topk + 1 < nodes, node * topk + 1, -1))
    next_sibling = each(np.where((node % topk > 0) & (node + 1 < nodes), node + 1, -1))
    path, count, start = each(np.minimum(2 * np.arange(width), nodes - 1)), each(3), each(5)
    rows = np.arange(batch, dtype=np.int32)
    flat_index = rows[:, None] * nodes + tokens
    table, end = each(np.arange(slots)), start + nodes
    mask = np.broadcast_to(np.tri(nodes, dtype=bool), (batch, nodes, nodes))
    cache, block = (blank(jnp.bfloat16, batch, *heads, n, head_size) for n in (slots, nodes))
    logits = blank(np.float32, batch, nodes, vocabulary)
    frontiers = each(np.arange(topk * (depth - 1) + 1) - 1)
    tree = {"topk": topk, "depth": depth, "draft_token_num": nodes, "tree_mask_mode": 1}
    branches = {"topk": topk, "num_steps": depth}
    calls = [
        case(ops.build_tree, parents),
        case(ops.parents_from_mask, mask),
        case(ranking.argmax, logits, tokens >= 0),
        case(top_k, blank(np.float32, batch, nodes, max(vocabulary, 130)), tokens >= 0),
        case(draw, logits, flat_index[:, :2], rows % 2 * 20, tokens),
        case(ops.verify_greedy, tokens, parents, first_child, max_depth=depth),
        case(truncate, path, count, path, start, np.int32([2, 7])),
        case(ops.write_kv, cache, block, start, updates=0, axis=-2),
        case(ops.commit_kv, cache, start, path, count, updates=0, axis=-2),
        case(ops.write_slots, table, rows, start, flat_index, updates=0),
        case(ops.read_slots, table, rows, start, size=nodes),
        case(ops.accepted_slots, flat_index, path),
        case(ops.pending_tokens, path, count),
        case(ops.shift_tokens, tokens, count, start),
        case(sglang.build_tree_kernel_efficient, frontiers, tokens[:, :-1], start, **tree),
        case(
            sglang.verify_tree_greedy,
            *(tokens, flat_index, first_child, next_sibling, first_child),
            num_spec_step=width,
        ),
        case(
            sglang.reconstruct_indices_from_tree_mask,
            *(blank(bool, mask.size), start),
            draft_token_num=nodes,
        ),
        case(
            sglang.assign_req_to_token_pool, rows, table, start, end, flat_index.ravel(), updates=1
        ),
        case(sglang.assign_extend_cache_locs, rows, table, start, end, size=batch * nodes),
        case(sglang.assign_draft_cache_locs_contiguous, rows, table, start, **branches),
        case(sglang.build_draft_decode_metadata, table, rows, start, **branches),
        case(sglang.fill_bonus_tokens, path, count),
        case(sglang.fill_accept_out_cache_loc, path, flat_index.ravel()),
        case(sglang.rotate_input_ids, flat_index.ravel(), rows * nodes, count, start),
    ]
    return {call.function.func.__name__: call for call in calls}
