"""Keeps what `specjax tune` measured: one JSON file for each model on each kind of machine."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from specjax._backends import cpu, native
from specjax._cli import _cache, _inputs, _terminal
from specjax._state.cost import cost_table

_VERSION = 1


def setup(model: str, target: Any) -> dict[str, Any]:
    """What the time of a pass depends on."""
    has_affinity = hasattr(os, "sched_getaffinity")
    # A model that is not quantized has no such key, as in the files of earlier releases.
    types = target.sources.block_types
    return ({"quantized": "+".join(types)} if types else {}) | {
        "model": _inputs.model_name(model),
        "dtype": str(target.dtype),
        "device": jax.devices()[0].device_kind,
        "instruction_set": None if native.why_missing() else cpu.instruction_set(),
        "cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
    }


def save(key: dict[str, Any], cost: specjax.Cost) -> Path:
    record = {
        "version": _VERSION,
        "setup": key,
        "nodes": np.asarray(cost.nodes).tolist(),
        "seconds": np.asarray(cost.seconds).tolist(),
    }
    path = _path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A reader sees the old file or the new one, never half of it.
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(record, indent=2) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def load(key: dict[str, Any], target: Any) -> specjax.Cost | None:
    """The stored cost, or None for the platform's default. A bad file is reported and skipped."""
    try:
        path = _path(key)
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, RuntimeError):  # RuntimeError: no home.
        return None
    except OSError as error:
        _terminal.note(f"specjax: warning: not using {error.filename}: {error.strerror}")
        return None
    try:
        record = json.loads(data)
        if record["version"] <= _VERSION:
            cost = specjax.Cost(np.array(record["nodes"]), np.array(record["seconds"]))
            cost_table(cost, target)  # Raises now what `init` would raise later.
            return cost
        problem = "a newer specjax wrote it"
    except (ValueError, TypeError, KeyError, RecursionError):
        problem = "it is damaged"
    _terminal.note(f"specjax: warning: not using {path}: {problem}. Run specjax tune again.")
    return None


def _path(key: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return _cache.folder() / "costs" / f"{digest[:16]}.json"
