"""JAX fixes its devices when it starts, so the cases run in processes of their own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from sharding.cases import FOLDER, PROMPTS, alone

from specjax import models
from specjax._sharding.shard_spec import split_heads

HERE = Path(__file__).parent


def start(*arguments, devices):
    paths = os.pathsep.join([str(HERE.parent), *sys.path])
    environment = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("mesh") / "alone.json"
    path.write_text(json.dumps([alone(i) for i in range(len(PROMPTS))]))
    return path


@pytest.mark.long
def test_on_four_devices(expected, monkeypatch):
    monkeypatch.setenv("OUTPUTS_ALONE", str(expected))
    wait_for(start("-m", "pytest", "-qx", HERE / "four_devices.py", devices=4))


@pytest.mark.long
@pytest.mark.thorough
def test_across_two_processes(expected):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    wait_for(*(start(HERE / "two_processes.py", port, i, expected, devices=2) for i in (0, 1)))


@pytest.mark.parametrize("shards", [1, 2, 3, 4, 6, 8, 16])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (9, 3), (15, 5), (12, 2), (32, 8), (4, 4)])
def test_each_query_head_lies_once_beside_its_key_head(heads, kv_heads, shards):
    queries, keys = (split.picks for split in split_heads(heads, kv_heads, shards))
    assert sorted(queries[queries >= 0]) == list(range(heads))
    beside = keys.repeat(queries.shape[1] // keys.shape[1], 1)
    np.testing.assert_array_equal(beside, queries // (heads // kv_heads))


def test_a_mesh_with_other_axes_is_refused():
    with pytest.raises(ValueError, match=r"'data', 'model' or both, got \('data', 'tp'\)"):
        models.from_pretrained(FOLDER, mesh=jax.make_mesh((1, 1), ("data", "tp")))
    with pytest.raises(TypeError, match="Mesh, got tuple"):
        models.from_pretrained(FOLDER, mesh=(2, 2))
