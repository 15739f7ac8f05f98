"""Behaviour that the vectors do not cover."""

import numpy as np
import pytest
from support import index_cases as cases

from specjax import sglang


@pytest.mark.parametrize(("nodes", "dtype"), [(8, "u1"), (9, "u2"), (32, "u4"), (34, "u4")])
@cases.on_all
def test_a_chain_packs_into_runs_of_ones(nodes, dtype, implementation):
    static = {"topk": 1, "depth": nodes - 1, "draft_token_num": nodes, "tree_mask_mode": 2}
    build = cases.traced(
        sglang.build_tree_kernel_efficient, implementation=implementation, **static
    )
    ids = np.arange(nodes - 1)[None]
    words = [2 ** (v + 1) - 1 >> c & 0xFFFFFFFF for v in range(nodes) for c in range(0, nodes, 32)]
    mask = build(ids - 1, ids, np.array([5])).tree_mask
    np.testing.assert_array_equal(mask, np.array(words, dtype), strict=True)


@pytest.mark.parametrize(
    ("mode", "size", "mask"),
    [(0, None, [1, 1, 0, 1, 1, 1]), (1, 5, [1, 0, 1, 1, 1]), (2, 3, [1, 3, 0])],
)
def test_the_size_of_a_mask(mode, size, mask):
    static = {"topk": 1, "depth": 1, "draft_token_num": 2, "tree_mask_mode": mode}
    tree = sglang.build_tree_kernel_efficient([[]], [[0]], [1], mask_size=size, **static)
    assert tree.tree_mask.tolist() == mask


def test_ties_and_nan_leave_the_tree_connected(implementation):
    # Request 0 has a chain a-b-c that scores 0.6 throughout, and beside a, d with 0.4.
    first_p = np.array([[0.6, 0.4], [np.nan, np.nan]], np.float32)
    step_p = np.broadcast_to(np.array([[1, 0], [0.5, 0]], np.float32), (2, 2, 2, 2))
    expand = cases.traced(sglang.eagle_expand, draft_token_num=3, implementation=implementation)
    result = expand(first_p, np.zeros((2, 2), int), step_p, np.zeros(step_p.shape, int))
    assert result.selected_index.tolist() == [[0, 2], [0, 1]]


@cases.on_all
def test_no_requests(implementation):
    def round_of(rows, table, parent_list, selected):
        options = {"implementation": implementation}
        static = {"topk": 1, "depth": 2, "draft_token_num": 3, "tree_mask_mode": 0, "mask_size": 2}
        tree = sglang.build_tree_kernel_efficient(parent_list, selected, rows, **static, **options)
        nodes = tree.retrive_index
        _, path, _ = sglang.verify_tree_greedy(nodes, *tree[2:], nodes, num_spec_step=3, **options)
        slots = sglang.assign_extend_cache_locs(rows, table, rows, rows, size=2, **options)
        table = sglang.assign_req_to_token_pool(rows, table, rows, rows, slots, **options)
        kept = sglang.fill_accept_out_cache_loc(path, slots, **options)
        return tree.tree_mask, slots, table, kept

    arrays = np.zeros(0, int), np.array([[7]]), *np.zeros((2, 0, 2), int)
    assert cases.as_lists(cases.traced(round_of)(*arrays)) == ([True, True], [-1, -1], [[7]], [])


@pytest.mark.parametrize(("topk", "nodes"), [(7, 32), (1023, 64)])
@cases.on_kernels
def test_large_ids_find_their_parents(topk, nodes, implementation):
    batch = 64 if implementation == "ffi" else 2  # the interpreter is slow

    def selections(rng):
        selected = rng.integers(2 * topk + topk * topk, size=(batch, nodes - 1))
        selected[:, ::2] += topk - 1 - selected[:, ::2] % topk  # where a division would round up
        parent_list = np.take_along_axis(
            selected, rng.integers(nodes - 1, size=(batch, topk + 1)), 1
        )
        return (
            parent_list,
            np.where(rng.random(selected.shape) < 0.3, 0, selected),
            np.ones(batch, int),
        )

    static = {"topk": topk, "depth": 2, "draft_token_num": nodes, "tree_mask_mode": 1}
    cases.assert_agree(
        sglang.build_tree_kernel_efficient, selections, implementation, draws=3, **static
    )
