import functools
import inspect
import types

import jax
import pytest
from support.kernel_cases import kernel_cases

from specjax import ops, sglang
from specjax._backends import native
from specjax._backends.gpu import support
from specjax._cli import _doctor, main


def report(capsys):
    assert main(["doctor"]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_on_a_cpu(capsys):
    text = report(capsys)
    assert f"jax {jax.__version__}" in text
    assert f"cpu {jax.device_count()} x cpu" in text
    assert "pallas unavailable: it needs" in text
    assert "ffi, the fastest on a CPU (these have pallas kernels too): accepted_slots," in text


def test_without_the_library(capsys, monkeypatch):
    monkeypatch.setattr(native, "why_missing", lambda: "it was not built")
    text = report(capsys)
    assert "ffi unavailable: it was not built" in text
    assert "xla, since ffi is unavailable: accepted_slots," in text


@pytest.mark.parametrize(("capability", "why"), [("7.5", "unavailable"), ("8.9", "opt-in")])
def test_on_a_gpu(capsys, monkeypatch, capability, why):
    card = types.SimpleNamespace(platform="gpu", device_kind="Card", compute_capability=capability)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [card, card])
    monkeypatch.setattr(support, "default_device", lambda: card)
    text = report(capsys)
    assert f"gpu 2 x Card, compute capability {capability}" in text
    assert f"xla, since pallas is {why}" in text
    assert "xla, since these have kernels only for CPUs: attention," in text


def test_every_public_operation_is_listed_once():
    listed = [name for names in _doctor.OPERATIONS.values() for name in names]
    for module in (ops, sglang):
        for name in module.__all__:
            assert listed.count(name) == (not inspect.isclass(getattr(module, name))), name


@pytest.mark.pallas
def test_the_operations_said_to_have_kernels_launch_one():
    cases = kernel_cases("small")
    # `force_length` is made of two of the others.
    assert set(_doctor.OPERATIONS["ffi", "pallas"]) == {*cases, "force_length"}
    for name, (function, arrays, _) in cases.items():
        jaxpr = jax.make_jaxpr(functools.partial(function, implementation="pallas"))(*arrays)
        assert "name=specjax_" in str(jaxpr), name
