"""A large enough model measures its cost on first loading, and later runs read the file."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from specjax import models
from specjax.models import _measured_costs

LLAMA = Path(__file__).parent / "golden" / "llama"


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_measured_costs, "SMALLEST_COSTED_MODEL", 0)
    monkeypatch.setattr(_measured_costs, "_SECONDS", 600)

    def load(**options):
        monkeypatch.setattr(_measured_costs, "_known", {})
        return models.from_pretrained(LLAMA, **options)

    return load


def test_it_is_measured_once_for_each_format_and_known_under_jit(new_process, tmp_path):
    with jax.transfer_guard("disallow"):
        first = new_process().cost
    assert first.seconds[0] < 0.5 and (np.diff(first.seconds) > 0).all()
    target, traced = new_process(), []
    jax.eval_shape(lambda target: traced.append(target.cost), target)
    assert traced[0].seconds.tolist() == first.seconds.tolist()
    new_process(dtype="bfloat16")
    assert len(list(tmp_path.rglob("*.json"))) == 4  # the MLPs' and attention's


def test_attention_is_charged_by_its_share_of_a_pass(new_process, tmp_path):
    with jax.transfer_guard("disallow"):
        assert sum(new_process()._context_cost) > 0
    for file in tmp_path.rglob("*.json"):
        record = json.loads(file.read_text())
        seconds = [3e-6, 1e-5] if "attention" in record["setup"] else [1e-3, 1.0]
        file.write_text(json.dumps(record | {"nodes": [1, 8], "seconds": seconds}))
    model = new_process()
    mlps = sum(leaf.nbytes for layer in model.layers for leaf in jax.tree.leaves(layer.mlp))
    whole = sum(leaf.nbytes for leaf in jax.tree.leaves((model.layers, model.head)))
    expected = np.array([2e-6, 1e-6]) * len(model.layers) / (1e-3 * whole / mlps)
    np.testing.assert_allclose(model._context_cost, expected)
    assert new_process(implementation="xla")._context_cost is None


def test_a_damaged_file_is_replaced(new_process, tmp_path):
    new_process()
    for file in tmp_path.rglob("*.json"):
        file.write_text("{")
    measured = new_process().cost
    assert new_process().cost.seconds.tolist() == measured.seconds.tolist()


def test_a_cache_that_cannot_be_written_is_no_error(new_process, tmp_path):
    (tmp_path / "specjax").touch()
    assert new_process().cost.seconds[0] < 0.5


def test_a_machine_that_is_too_slow_keeps_the_default(new_process, tmp_path, monkeypatch):
    monkeypatch.setattr(_measured_costs, "_SECONDS", 0)
    assert new_process().cost.seconds[0] == 1
    assert not list(tmp_path.iterdir())
