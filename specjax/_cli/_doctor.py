"""`specjax doctor`: what is installed, and which implementation each operation would use."""

import argparse
import collections
import importlib.metadata
import platform
import sys
import textwrap

import jax

from specjax._backends import cpu, native
from specjax._backends.gpu import support
from specjax._cli import _terminal

_PACKAGES = "specjax", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu", "flax"

# The operations that have code of their own under these implementations, besides `xla`.
OPERATIONS = {
    ("ffi", "pallas"): [
        "accepted_slots",
        "argmax",
        "build_tree",
        "commit_kv",
        "parents_from_mask",
        "pending_tokens",
        "read_slots",
        "shift_tokens",
        "truncate",
        "verify_greedy",
        "write_kv",
        "write_slots",
        "force_length",
        "assign_draft_cache_locs_contiguous",
        "assign_extend_cache_locs",
        "assign_req_to_token_pool",
        "build_draft_decode_metadata",
        "build_tree_kernel_efficient",
        "fill_accept_out_cache_loc",
        "fill_bonus_tokens",
        "reconstruct_indices_from_tree_mask",
        "rotate_input_ids",
        "verify_tree_greedy",
    ],
    ("ffi",): [
        "attention",
        "matmul",
        "tally",
        "top_k",
        "eagle_expand",
        "organize_draft_results",
        "select_top_k_tokens",
    ],
    (): [
        "direct_map",
        "force_reference",
        "grow_beam",
        "map_tokens",
        "offset_map",
        "start_beam",
        "verify_block",
        "verify_rejection",
        "verify_tree_sampling",
        "tree_speculative_sampling_target_only",
    ],
}


def run(arguments: argparse.Namespace) -> None:
    # The versions go first, since they matter most when JAX cannot start its backend.
    _section("Versions", _versions())
    _section("Devices", _devices())
    _section("Implementations", _implementations())
    _terminal.write("With implementation=None\n")
    for kernels, names in OPERATIONS.items():
        listed = textwrap.fill(
            ", ".join(names), 96, initial_indent=" " * 4, subsequent_indent=" " * 4
        )
        _terminal.write(f"  {_choice(kernels)}\n{listed}\n")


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


def _choice(kernels: tuple[str, ...]) -> str:
    """The default for operations that have these kernels, and why."""
    if not kernels:
        return "xla, since these have no kernels:"
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and native.why_missing() is None:
        also = "these have pallas kernels too" if "pallas" in kernels else "pallas runs xla's code"
        return f"ffi, the fastest on a CPU ({also}):"
    if on_cpu:
        return "xla, since ffi is unavailable:"
    if "pallas" not in kernels:
        return "xla, since these have kernels only for CPUs:"
    if support.why_unavailable():
        return "xla, since pallas is unavailable:"
    return "xla, since pallas is opt-in until it has been measured on a GPU:"
