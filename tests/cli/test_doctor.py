import types

import jax
import pytest

from specjax._backends import native
from specjax._backends.gpu import support
from specjax._cli import main


def report(capsys):
    assert main(["doctor"]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_on_a_cpu(capsys):
    text = report(capsys)
    assert f"jax {jax.__version__}" in text
    assert f"cpu {jax.device_count()} x cpu" in text
    assert "pallas unavailable: it needs" in text
    assert "With implementation=None ffi, the fastest on a CPU;" in text


def test_without_the_library(capsys, monkeypatch):
    monkeypatch.setattr(native, "why_missing", lambda: "it was not built")
    text = report(capsys)
    assert "ffi unavailable: it was not built" in text
    assert "With implementation=None xla, since ffi is unavailable" in text


@pytest.mark.parametrize(("capability", "why"), [("7.5", "unavailable"), ("8.9", "opt-in")])
def test_on_a_gpu(capsys, monkeypatch, capability, why):
    card = types.SimpleNamespace(platform="gpu", device_kind="Card", compute_capability=capability)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [card, card])
    monkeypatch.setattr(support, "default_device", lambda: card)
    text = report(capsys)
    assert f"gpu 2 x Card, compute capability {capability}" in text
    assert f"With implementation=None xla, since pallas is {why}" in text
