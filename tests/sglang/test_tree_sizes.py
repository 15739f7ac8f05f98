"""AVX-512 has a kernel of its own for small, healthy trees. Both sides of each limit agree."""

import functools

import chex
import jax
import numpy as np
import pytest

from specjax import sglang
from specjax.ops import _cpu

BATCH = 60


def grown(rng, topk, depth, nodes):
    """One healthy request. Groups hang from ids of any earlier group, so no two are alike."""
    groups = 1 + (depth - 1) * topk
    parent_list = [
        -1,
        *(rng.integers(min(g, 1 + (g - 1) // topk) * topk) for g in range(1, groups)),
    ]
    selected, offered = [], list(range(topk))
    while len(selected) < nodes - 1:
        selected.append(offered.pop(rng.integers(len(offered))))
        below = (g for g in range(1, groups) if parent_list[g] == selected[-1])
        offered += [g * topk + k for g in below for k in range(topk)]
    return parent_list, selected


@pytest.mark.parametrize(
    ("topk", "depth", "nodes"),
    [
        *[(1, 2, 2), (1, 64, 64), (1, 65, 64), (3, 5, 17), (8, 5, 32), (7, 4, 33), (10, 6, 64)],
        *[(9, 8, 63), (10, 6, 65), (31, 2, 48), (32, 2, 48), (5, 1, 4)],
    ],
)
def test_every_instruction_set_builds_xlas_tree(topk, depth, nodes):
    rng = np.random.default_rng(nodes)
    requests = [grown(rng, topk, depth, nodes) for _ in range(BATCH)]
    parent_list, selected = (np.array(part, np.int32) for part in zip(*requests, strict=True))
    # Two in three get one wrong id: a repeat, a stranger, or one that is right in its low 16 bits.
    for b in range(BATCH // 3, BATCH):
        row = (parent_list, selected)[b % 2][b]
        at = rng.integers(len(row))
        end = parent_list.shape[1] * topk
        row[at] = rng.choice([rng.choice(selected[b]), rng.integers(end), end, -1, row[at] + 2**16])

    def build(implementation):
        options = {"topk": topk, "depth": depth, "draft_token_num": nodes, "tree_mask_mode": 1}
        function = functools.partial(
            sglang.build_tree_kernel_efficient, implementation=implementation, **options
        )
        return jax.device_get(jax.jit(function)(parent_list, selected, np.arange(BATCH)))

    expected = build("xla")
    for name in dict.fromkeys([_cpu.instruction_set(), "portable"]):
        with _cpu.forced(name):
            chex.assert_trees_all_equal(build("ffi"), expected)
