"""`specjax doctor`: what is installed, and which implementation is the default."""

import argparse
import collections
import importlib.metadata
import platform
import sys

import jax

from specjax._backends import cpu, native
from specjax._backends.gpu import support
from specjax._cli import _terminal

_PACKAGES = "specjax", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu", "flax"


def run(arguments: argparse.Namespace) -> None:
    # The versions go first, since they matter most when JAX cannot start its backend.
    _section("Versions", _versions())
    _section("Devices", _devices())
    _section("Implementations", _implementations())
    _terminal.write(f"With implementation=None\n  {_default_implementation()}\n")


def _section(title: str, rows: list[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in rows)
    lines = "".join(f"  {name:{width}}  {_terminal.one_line(text)}\n" for name, text in rows)
    _terminal.write(f"{title}\n{lines}\n")


def _versions() -> list[tuple[str, str]]:
    rows = [("python", f"{platform.python_version()} on {sys.platform}, {platform.machine()}")]
    for name in _PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        if found is not None:
            rows.append((name, found.version))
    return rows


def _devices() -> list[tuple[str, str]]:
    def described(device: jax.Device) -> str:  # type: ignore[name-defined]
        if support.compute_capability(device) is None:
            return device.device_kind
        return f"{device.device_kind}, compute capability {device.compute_capability}"

    kinds = collections.Counter(map(described, jax.devices()))
    return [(jax.default_backend(), f"{count} x {kind}") for kind, count in kinds.items()]


def _implementations() -> list[tuple[str, str]]:
    no_ffi, no_pallas = native.why_missing(), support.why_unavailable()
    ffi = f"unavailable: {no_ffi}" if no_ffi else f"available on the CPU ({cpu.instruction_set()})"
    pallas = f"unavailable: {no_pallas}" if no_pallas else "available"
    return [("xla", "available"), ("ffi", ffi), ("pallas", pallas)]


def _default_implementation() -> str:
    """What `dispatch` chooses here, and why."""
    if jax.default_backend() == "cpu":
        if native.why_missing():
            return "xla, since ffi is unavailable"
        return "ffi, the fastest on a CPU; an operation that has no C++ kernel runs xla's code"
    if support.why_unavailable():
        return "xla, since pallas is unavailable"
    return "xla, since pallas is opt-in until it has been measured on a GPU"
