"""Indices that SGLang leaves undefined: traced ones have one meaning, and concrete ones raise."""

import jax
import numpy as np
import pytest
from support import index_cases as cases
from support.index_cases import HIGH, LOW, indices

from specjax import sglang

pytestmark = pytest.mark.thorough

B, K, D, N = 5, 2, 4, 9
TREE = {"topk": K, "depth": D, "draft_token_num": N}
BRANCHES = {"topk": K, "num_steps": 2}
TABLE = np.arange(12).reshape(2, 6)


def drafts(rng):
    probs = np.array([0, -0.0, 1e-42, 0.25, 0.5, 0.5, 1, 1, -1, np.inf, np.nan], np.float32)
    first, later = (B, K), (D - 1, B, K, K)
    arrays = ((rng.choice(probs, shape), indices(rng, 0, 99, *shape)) for shape in (first, later))
    return sum(arrays, ())


def selections(rng):
    # Ids 512 apart share an entry of the C++'s lookup table.
    aliases = (rng.random((B, N - 1)) < 0.05) * np.int32(512)
    selected = indices(rng, 0, 15, B, N - 1) ^ aliases
    return indices(rng, -1, 14, B, K * (D - 1) + 1), selected, indices(rng, -1, 6, B)


def links(rng):
    candidates, target = indices(rng, 0, 3, 2, B, N)
    return candidates, indices(rng, 0, B * N + 1, B, N), *indices(rng, -1, N + 1, 2, B, N), target


def masks(rng):
    return rng.random(B * N * N) < 0.3, indices(rng, -1, 99, B)


def branches(rng):
    return indices(rng, -1, 4, B), indices(rng, 0, 99, 3, 9), indices(rng, -3, 11, B)


def ranges(rng):
    return *branches(rng), indices(rng, 0, 12, B)


def segments(rng):
    start, at = indices(rng, -1, 16, 2, B)
    return indices(rng, 0, 99, 16), start, indices(rng, -1, 7, B), indices(rng, 100, 200, B), at


def table_first(rng):
    rows, table, lengths = branches(rng)
    return table, rows, lengths


OPERATIONS = {
    "expand": (sglang.eagle_expand, drafts, {"draft_token_num": N}),
    **{
        f"build, mode {mode}": (
            sglang.build_tree_kernel_efficient,
            selections,
            TREE | {"tree_mask_mode": mode, "mask_size": 520},
        )
        for mode in range(3)
    },
    "verify": (sglang.verify_tree_greedy, links, {"num_spec_step": 4}),
    "reconstruct": (sglang.reconstruct_indices_from_tree_mask, masks, {"draft_token_num": N}),
    "write": (
        sglang.assign_req_to_token_pool,
        lambda rng: (*ranges(rng), indices(rng, 100, 999, 16)),
        {},
    ),
    "read": (sglang.assign_extend_cache_locs, ranges, {"size": 16}),
    "draft slots": (sglang.assign_draft_cache_locs_contiguous, branches, BRANCHES),
    "branch rows": (sglang.build_draft_decode_metadata, table_first, BRANCHES),
    "bonus": (
        sglang.fill_bonus_tokens,
        lambda rng: (indices(rng, 0, 99, B, 4), indices(rng, 0, 6, B)),
        {},
    ),
    "accepted slots": (
        sglang.fill_accept_out_cache_loc,
        lambda rng: (indices(rng, -9, 22, B, 4), indices(rng, 0, 99, 20)),
        {},
    ),
    "rotate": (sglang.rotate_input_ids, segments, {}),
    "rotate to the end": (sglang.rotate_input_ids, lambda rng: segments(rng)[:4], {}),
}


@pytest.mark.parametrize("name", OPERATIONS)
@cases.always_on_kernels
def test_the_implementations_agree_on_any_input(name, implementation):
    function, draw, static = OPERATIONS[name]
    cases.assert_agree(function, draw, implementation, draws=60, **static)


@pytest.mark.parametrize("name", OPERATIONS)
@cases.on_kernels
def test_vmap_and_x64(name, implementation):
    function, draw, static = OPERATIONS[name]
    cases.assert_maps_with_x64(function, draw, implementation, **static)


@cases.on_kernels
def test_more_entries_than_a_vector_holds(implementation):
    def accepted(rng):
        return indices(rng, -40, 22, 60, 5), indices(rng, 0, 99, 20)

    def long_branches(rng):
        return indices(rng, 0, 99, 3, 300), indices(rng, -1, 4, 3), indices(rng, 128, 310, 3)

    cases.assert_agree(sglang.fill_accept_out_cache_loc, accepted, implementation, draws=9)
    cases.assert_agree(
        sglang.build_draft_decode_metadata, long_branches, implementation, draws=9, **BRANCHES
    )


@cases.on_all
def test_a_range_that_leaves_the_table_harms_no_other(implementation):
    ranges = map(np.array, ([0, HIGH, 0, 1], TABLE, [5, 0, 3, 1], [7, 1, LOW, 3]))
    write = cases.traced(sglang.assign_req_to_token_pool, implementation=implementation)
    table = write(*ranges, np.arange(20, 25))
    assert table.tolist() == [[0, 1, 2, 3, 4, 20], [6, 23, 24, 9, 10, 11]]


@cases.on_all
def test_a_cycle_of_siblings_and_a_lost_root_harm_no_other(implementation):
    verify = cases.traced(sglang.verify_tree_greedy, num_spec_step=2, implementation=implementation)
    flat_index = [[0, 1, 2], [HIGH, 4, 5], [6, 7, 8]]
    siblings = [[-1, 2, 1], [-1, 2, -1], [-1, 2, -1]]
    target = [[9, 0, 0], [5, 0, 0], [6, 0, 7]]
    result = verify(
        *map(np.array, ([[0, 5, 6]] * 3, flat_index, [[1, -1, -1]] * 3, siblings, target))
    )
    assert cases.as_lists(result) == (
        [9, -1, -1, -1, -1, -1, 6, -1, 7],
        [[0, -1], [-1, -1], [6, 8]],
        [0, -1, 1],
    )


def test_a_donated_table_is_updated_in_place(implementation):
    def update(table, step, rows, slots):
        arrays = rows, table, rows + step, rows + 8, slots
        return sglang.assign_req_to_token_pool(*arrays, implementation=implementation)

    table = jax.ShapeDtypeStruct((64, 4096), np.int32)
    cases.assert_in_place(update, table, np.arange(4), np.arange(32))


def build(selected=((0,),), lengths=(3,), **changes):
    static = {"topk": 2, "depth": 1, "draft_token_num": 2, "tree_mask_mode": 0} | changes
    return sglang.build_tree_kernel_efficient([[]], selected, lengths, **static)


def verify(flat_index=((0, 1),), children=((1, -1),), siblings=((-1, -1),)):
    tokens = [[0, 0]]
    return sglang.verify_tree_greedy(
        tokens, flat_index, children, siblings, tokens, num_spec_step=2
    )


def write(rows, start, end):
    return sglang.assign_req_to_token_pool(rows, TABLE, start, end, [7, 8, 9, 10])


def rotate(start, count, at=None):
    return sglang.rotate_input_ids([1, 2, 3, 4], start, count, [9] * len(start), at)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build(selected=[[2]]), "selected_index must be from 0 to 1, got 2"),
        (lambda: build(lengths=[-1]), "verified_seq_len must be from 0"),
        (lambda: build(lengths=[2**30]), "tree_mask can have at most"),
        (lambda: build(tree_mask_mode=3), "tree_mask_mode must be from 0 to 2"),
        (lambda: build(mask_size=9), "mask_size must be from 10"),
        (lambda: build(depth=2), r"parent_list must have shape \[B, 3\]"),
        (lambda: jax.jit(build)([[0]], [3]), "mask_size must be given"),
        (lambda: verify(flat_index=[[0, 2]]), "retrive_index must be from 0 to 1, got 2"),
        (lambda: verify(flat_index=[[1, 1]]), "retrive_index must not repeat"),
        (lambda: verify(children=[[2, -1]]), "retrive_next_token must be from -1 to 1"),
        (lambda: verify(siblings=[[-1, 1]]), "a cycle in request 0"),
        (lambda: write([2], [0], [1]), "req_pool_indices must be from 0 to 1, got 2"),
        (lambda: write([0], [2], [1]), "start_offset:end_offset must be a range"),
        (lambda: write([0], [0], [5]), "out_cache_loc must be at least the ranges' total, 5"),
        (lambda: write([0, 0], [0, 1], [2, 3]), "must not overlap"),
        (lambda: sglang.assign_extend_cache_locs([0], TABLE, [0], [3], size=2), "size must be at"),
        (
            lambda: sglang.build_draft_decode_metadata(TABLE, [0], [3], **BRANCHES),
            "seq_lens must be from 0 to 2, got 3",
        ),
        (lambda: sglang.fill_bonus_tokens([[4]], [0]), "accept_lens must be from 1 to 1, got 0"),
        (lambda: sglang.fill_accept_out_cache_loc([1], [7]), "accept_index must be from -1 to 0"),
        (lambda: sglang.fill_accept_out_cache_loc([0], [7], size=0), "size must be from 1"),
        (lambda: rotate([2], [3]), r"extend_start_loc \+ extend_seq_lens must be from 0 to 4"),
        (lambda: rotate([0, 1], [2, 2]), "segments of input_ids must not overlap"),
        (lambda: rotate([0], [2], [2]), "select_index must lie in its request's segment, 0:2"),
        (lambda: sglang.organize_draft_results([], draft_token_num=2), "at least one step"),
        (
            lambda: sglang.eagle_expand(*drafts(np.random.default_rng(0)), draft_token_num=16),
            "draft_token_num must be from 2 to 15",
        ),
    ],
)
def test_what_can_be_seen_to_be_wrong_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
