import json
from pathlib import Path

import numpy as np
import pytest

import specjax
from specjax._cli import _costs
from specjax._engine import generate
from specjax._state import cost_file

KEY = {"model": "a/b", "cores": 2}
COST = specjax.Cost(np.array([1.0, 8.0]), np.array([0.25, 0.5]))


def test_generate_uses_what_tune_measured(command, monkeypatch):
    costs, init = [], generate.init_with_matchers

    def spy(*arguments, cost, **options):
        costs.append(cost)
        return init(*arguments, cost=cost, **options)

    monkeypatch.setattr(generate, "init_with_matchers", spy)
    command("generate", "hi", "--max-new-tokens", 24)
    table = command("tune").out.splitlines()[1:]
    assert command("generate", "hi", "--max-new-tokens", 24).status == 0
    assert costs[0] is None
    assert costs[1].nodes.tolist() == [float(line.split()[0]) for line in table]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cost_file.save(KEY, COST)


def test_costs_belong_to_one_setup(saved):
    assert _costs.load(KEY).seconds.tolist() == [0.25, 0.5]
    assert _costs.load(KEY | {"cores": 4}) is None
    assert list(saved.parent.iterdir()) == [saved]


def test_version_1_is_still_found_and_read(monkeypatch):
    # Never regenerate this folder: it stands for the caches that people have.
    cache = Path(__file__).resolve().with_name("cache_version_1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    cost = _costs.load(KEY)
    assert (cost.nodes.tolist(), cost.seconds.tolist()) == ([1, 8], [0.25, 0.5])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": 2}, "a newer specjax wrote it"),
        ({"version": None}, "it is damaged"),
        ({"seconds": [0.25]}, "it is damaged"),
        ({"seconds": [0.25, float("nan")]}, "it is damaged"),
        ({"nodes": [8, 1]}, "it is damaged"),
        (None, "it is damaged"),
    ],
)
def test_a_bad_file_is_reported_and_not_used(saved, capsys, change, problem):
    text = saved.read_text()
    saved.write_text(json.dumps(json.loads(text) | change) if change else text[:-9])
    assert _costs.load(KEY) is None
    assert f"{saved}: {problem}" in capsys.readouterr().err
