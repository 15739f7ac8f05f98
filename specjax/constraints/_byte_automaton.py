"""A deterministic automaton over bytes, built by outlines-core within a bound on time and memory.

A short pattern can take it minutes and gigabytes, and it cannot be interrupted, so it runs in a
process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specjax._grammar.automaton import MAX_STATES
from specjax.constraints import _worker

_CPU_SECONDS = 3
_BYTES = 1 << 30
_WALL_SECONDS = 60  # for systems that do not enforce the other two


class ByteAutomaton(NamedTuple):
    """State 0 is the start."""

    table: np.ndarray  # int16 [S, 256]: the next state, or -1
    accepting: np.ndarray  # bool [S]


def determinize(pattern: str) -> ByteAutomaton:
    """For the texts that `pattern`, in Rust's syntax, matches as a whole."""
    limits = map(str, (MAX_STATES, _CPU_SECONDS, _BYTES))
    try:
        worker = subprocess.run(
            [sys.executable, "-P", Path(_worker.__file__), *limits],
            input=pattern.encode(),
            capture_output=True,
            timeout=_WALL_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    except subprocess.TimeoutExpired:
        raise _too_large(f"building it took over {_WALL_SECONDS} s") from None
    message = worker.stderr.decode(errors="replace").strip()
    if worker.returncode == _worker.TOO_MANY_STATES:
        raise _too_large(f"it has {int(message):,} states")
    if worker.returncode < 0 or worker.returncode == _worker.OUT_OF_MEMORY:
        raise _too_large(f"building it took over {_CPU_SECONDS} s or {_BYTES >> 30} GiB")
    if worker.returncode == _worker.REFUSED:
        raise ValueError(f"outlines-core cannot compile the constraint: {message}")
    if worker.returncode:
        raise RuntimeError(f"the process that compiles constraints failed:\n{message}")
    rows = np.frombuffer(worker.stdout, np.int16).reshape(-1, _worker.END + 1)
    return ByteAutomaton(rows[:, : _worker.END], rows[:, _worker.END] >= 0)


def _too_large(why: str) -> ValueError:
    return ValueError(
        f"the automaton is too large: {why}, and the limit is {MAX_STATES:,} states. "
        "Long bounded repeats, such as a large maxLength or maxItems, are the usual cause"
    )
