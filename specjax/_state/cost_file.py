"""Keeps measured costs between runs: one JSON file for each setup that they were measured in."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from specjax._state.cost import Cost, parse_cost
from specjax._util.files import cache_folder, write_atomically

_VERSION = 1


def usable_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def save(setup: dict[str, Any], cost: Cost) -> Path:
    record = {
        "version": _VERSION,
        "setup": setup,
        "nodes": np.asarray(cost.nodes).tolist(),
        "seconds": np.asarray(cost.seconds).tolist(),
    }
    path = _path(setup)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, f"{json.dumps(record, indent=2)}\n".encode())
    return path


def load(setup: dict[str, Any]) -> Cost | None:
    """None if there is no file. One that cannot be used raises a `ValueError` that names it."""
    try:
        path = _path(setup)
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, RuntimeError):  # RuntimeError: no home.
        return None
    except OSError as error:
        raise ValueError(f"{error.filename}: {error.strerror}") from None
    try:
        record = json.loads(data)
        if record["version"] <= _VERSION:
            cost = Cost(np.array(record["nodes"]), np.array(record["seconds"]))
            parse_cost(cost)  # Raises now what `init` would raise later.
            return cost
        problem = "a newer specjax wrote it"
    except (ValueError, TypeError, KeyError, RecursionError):
        problem = "it is damaged"
    raise ValueError(f"{path}: {problem}")


def _path(setup: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "costs" / f"{digest[:16]}.json"
