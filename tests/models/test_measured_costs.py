"""A large enough model measures its cost on first loading, and later runs read the file."""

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
    assert len(list(tmp_path.rglob("*.json"))) == 2


def test_a_damaged_file_is_replaced(new_process, tmp_path):
    new_process()
    (file,) = tmp_path.rglob("*.json")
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
