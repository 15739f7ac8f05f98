"""Batches large enough for the C++ to share among threads."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import index_cases as cases

from specjax import ops

BATCH, NODES = 256, 32


def large_round(parents, tokens, cache, table, slots, implementation):
    options = {"implementation": implementation}
    tree = ops.build_tree(parents, **options)
    accepted = ops.verify_greedy(tokens, parents, tokens[::-1], max_depth=3, **options)
    cache = ops.write_kv(cache, cache[::-1, :8], tokens[:, 0], **options)
    cache = ops.commit_kv(cache, tokens[:, 0], accepted.path, accepted.count, **options)
    return tree, accepted, cache, ops.write_slots(table, slots[:, 0], slots[:, 1], slots, **options)


def inputs(rng):
    return (
        cases.parents(rng, BATCH, NODES),
        cases.indices(rng, 0, 2, BATCH, NODES),
        rng.random((BATCH, NODES, 64), np.float32),
        np.zeros((400, 900), np.int32),
        cases.indices(rng, 0, 400, BATCH, 512),
    )


def test_threads_change_nothing():
    cases.assert_agree(large_round, inputs, draws=1)


@pytest.mark.skipif(shutil.which("taskset") is None, reason="needs taskset")
@pytest.mark.long
def test_one_core_does_not_starve():
    core = str(min(os.sched_getaffinity(0)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = ["taskset", "-c", core, sys.executable, __file__]
    subprocess.run(command, check=True, timeout=120, env=environment)


if __name__ == "__main__":
    run = cases.traced(large_round, implementation="ffi")
    jax.block_until_ready([run(*inputs(np.random.default_rng(0))) for _ in range(3)])
