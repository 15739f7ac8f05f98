"""AVX-512 has a kernel of its own for small, healthy trees. Both sides of each limit agree."""

import functools

import chex
import jax
import numpy as np
import pytest
from support.instruction_sets import runnable_sets

from specjax import sglang
from specjax._backends import cpu

BATCH = 60


def grown(rng, topk, depth, nodes):
    """One healthy request. It favours nodes that have children, so that many trees are deep."""
    levels = [np.arange(topk), *np.arange(topk**2 * (depth - 1)).reshape(-1, topk**2) + topk]
    parent_list = [-1, *(id for ids in levels[:-1] for id in rng.permutation(ids)[:topk])]
    selected, offered = [], list(range(topk))
    while len(selected) < nodes - 1:
        newest = offered[-topk:] if rng.random() < 0.5 else offered
        fertile = [id for id in newest if id in parent_list]
        selected.append(rng.choice(fertile or newest))
        offered.remove(selected[-1])
        if selected[-1] in parent_list:
            first = parent_list.index(selected[-1]) * topk
            offered += range(first, first + topk)
    return parent_list, selected


@pytest.mark.long
@pytest.mark.parametrize("kernels", ["vnni", "portable"])
@pytest.mark.parametrize(
    ("topk", "depth", "nodes"),
    [
        *[(1, 2, 3), (1, 64, 64), (1, 65, 64), (3, 5, 17), (8, 5, 32), (7, 4, 33), (10, 6, 64)],
        *[(9, 8, 63), (10, 6, 65), (31, 2, 48), (32, 2, 48), (5, 1, 4)],
    ],
)
@pytest.mark.thorough
def test_every_instruction_set_builds_xlas_tree(topk, depth, nodes, kernels):
    if not runnable_sets([kernels]):
        pytest.skip(f"this CPU lacks {kernels}")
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
    depths = expected.positions.reshape(BATCH, -1) - np.arange(BATCH)[:, None]
    assert depths[: BATCH // 3].max() == min(depth, nodes - 1)
    with cpu.forced(kernels):
        chex.assert_trees_all_equal(build("ffi"), expected)
