"""What only the GPU kernels have. The other files here run them beside `xla` and `ffi`."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import index_cases as cases
from support.kernel_cases import kernel_cases

from specjax import ops, sglang, testing
from specjax._backends.gpu import support
from specjax._sampling.ranking import argmax


def logits(rng, vocab):
    rows = rng.integers(-400, 1, (14, vocab)) * rng.choice([1, -0.0], (14, vocab), p=[0.999, 0.001])
    for row in rows[:6]:
        row[rng.integers(vocab, size=2)] = rng.choice([np.nan, np.inf, -np.inf, 3], 2)
    rows[6:9], rows[7, 2], rows[8, -1], rows[9, -1], rows[10, -1] = -np.inf, np.inf, -5, 9, np.nan
    return rows.astype(np.float32), np.arange(14) != 12


def naive_argmax(rows, live):
    valid = live & ~np.isnan(rows).any(1) & np.isfinite(rows).any(1)
    return np.where(valid, rows.argmax(1), -1)


@pytest.mark.parametrize(
    "vocab",
    [pytest.param(v, marks=pytest.mark.pallas(slow=v != 4501)) for v in (5, 128, 1003, 4501)],
)
def test_argmax_with_ties_and_values_that_are_not_finite(vocab):
    cases.assert_agree(argmax, lambda rng: logits(rng, vocab), "pallas", oracle=naive_argmax)


def pretend(monkeypatch, version, platform, kind, **more):
    device = types.SimpleNamespace(platform=platform, device_kind=kind, **more)
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(support, "default_device", lambda: device)


@pytest.mark.parametrize(
    ("version", "platform", "kind", "capability", "message"),
    [
        ((0, 11, 1), "gpu", "A100", "8.0", "needs jax 0.11.2 or later.* this is jax 0.11.1"),
        ((0, 11, 2), "gpu", "Tesla T4", "7.5", "capability 8.0 or later.* Tesla T4 has 7.5"),
        ((0, 11, 2), "gpu", "MI300X", "gfx942", "needs an NVIDIA GPU.* running on MI300X"),
        ((0, 11, 2), "cpu", "cpu", "", r"needs an NVIDIA GPU.*jax\[cuda13\].*interpret_pallas"),
    ],
)
def test_the_error_says_what_is_needed(monkeypatch, version, platform, kind, capability, message):
    pretend(monkeypatch, version, platform, kind, compute_capability=capability)
    for call in (
        lambda: ops.build_tree([[0]], implementation="pallas"),
        lambda: sglang.fill_bonus_tokens([[0]], [1], implementation="pallas"),
        lambda: ops.map_tokens([0], [0], implementation="pallas"),  # it has no kernel
    ):
        with pytest.raises(RuntimeError, match=f"cannot run implementation='pallas': .*{message}"):
            call()


@pytest.mark.parametrize("capability", ["8.0", "12.0"])
def test_a_fit_card_is_taken_only_when_asked_for(monkeypatch, capability):
    pretend(monkeypatch, (0, 12, 0), "gpu", "card", compute_capability=capability)
    assert support.why_unavailable() is None
    default = jax.jit(ops.build_tree).trace(jnp.zeros((1, 3), int))
    assert "custom_call" not in default.lower(lowering_platforms=("cuda",)).as_text()


def test_an_old_jax_cannot_interpret(monkeypatch):
    pretend(monkeypatch, (0, 10, 2), "cpu", "cpu")
    with pytest.raises(RuntimeError, match=r"needs jax 0\.11\.2"), testing.interpret_pallas():
        pass


@pytest.mark.pallas
def test_each_operation_that_has_a_kernel_launches_it():
    for name, (function, arrays, _) in kernel_cases("small").items():
        jaxpr = jax.make_jaxpr(functools.partial(function, implementation="pallas"))(*arrays)
        assert "name=specjax_" in str(jaxpr), name
