"""Measures a built-in model's `Cost` on this CPU as it first loads, in under a second.

Compiling a whole pass would take longer than that, so only some of its MLPs are timed. They tell
how many nodes it takes for arithmetic to outlast reading the weights, which differs most between
machines.
"""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax._backends import cpu
from specjax._drafting import weight_bytes
from specjax._nn.experts import Experts
from specjax._nn.layer import LayerConfig, Mlp
from specjax._state import cost_file
from specjax._state.cost import SMALLEST_COSTED_MODEL, Cost

_NODES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 32])
_BYTES = 128 << 20  # to time: more than most CPUs' caches hold
_SECONDS, _MOST_TURNS = 0.4, 9
# The rest of a round, as shares of the matmuls' time: of a pass of one node, and of each node's
# arithmetic. The second is mostly attention, at a few hundred tokens of context.
_FIXED_SHARE, _SHARE_OF_EACH_NODE = 0.15, 0.1

_known: dict[str, Cost | None] = {}


def measured_cost(mlps: Sequence[Mlp]) -> Cost | None:
    """What `load_or_measure` found for MLPs of these shapes. They may be traced."""
    return known_cost(_setup(mlps))


def load_or_measure(mlps: Sequence[Mlp], config: LayerConfig) -> None:
    if weight_bytes(mlps) >= SMALLEST_COSTED_MODEL:
        load_or_run(_setup(mlps), functools.partial(_measure, mlps, config))


def known_cost(work: dict[str, Any]) -> Cost | None:
    return _known.get(json.dumps(work | _machine()))


def load_or_run(work: dict[str, Any], measure: Callable[[], Cost | None]) -> None:
    """Makes the cost of `work` on this machine known, from its file or else by `measure`."""
    setup, cost = work | _machine(), None
    if json.dumps(setup) in _known:
        return
    with contextlib.suppress(ValueError):  # A bad file is measured again.
        cost = cost_file.load(setup)
    if cost is None and (cost := measure()) is not None:
        with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: no home.
            cost_file.save(setup, cost)
    _known[json.dumps(setup)] = cost


def _setup(mlps: Sequence[Mlp]) -> dict[str, Any]:
    matrices = [matrix for mlp in mlps for matrix in (mlp.gate_up, mlp.down)]
    sizes = [len(mlps), mlps[0].down.outputs, mlps[0].down.inputs]
    if any(isinstance(mlp, Experts) for mlp in mlps):
        sizes.append(weight_bytes(mlps))  # which counts the experts that a token chooses
    return {
        "mlps": sizes,
        "formats": sorted({f"{matrix.format} {matrix.dtype}" for matrix in matrices}),
    }


def _machine() -> dict[str, Any]:
    cores = cost_file.usable_cores()
    return {"cpu": _cpu_model(), "instruction_set": cpu.instruction_set(), "cores": cores}


@functools.cache
def _cpu_model() -> list[str]:
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted(
            {line for line in lines if line.startswith(("model", "cpu family", "CPU part"))}
        )
    return []


def _measure(mlps: Sequence[Mlp], config: LayerConfig) -> Cost | None:
    """None if the machine is too slow to time enough sizes."""
    timed = list(mlps[: -(-_BYTES // weight_bytes(mlps[0]))])
    # Nodes that are all alike choose the same experts, so a mixture is timed as a dense MLP.
    x = np.random.default_rng(0).normal(size=(1, mlps[0].down.outputs)).astype(np.float32)
    x = x.repeat(_NODES[-1], 0)
    x, masks = jax.device_put((x, [np.arange(len(x)) < nodes for nodes in _NODES]))
    jax.block_until_ready(_run(timed, x, masks[0], config))  # compiles
    least, deadline = np.full(len(_NODES), np.inf), time.perf_counter() + _SECONDS
    # Sizes take turns, so that a slow spell on the machine falls on all of them alike.
    for _, (i, live) in itertools.product(range(_MOST_TURNS), enumerate(masks)):
        if (began := time.perf_counter()) > deadline:
            break
        jax.block_until_ready(_run(timed, x, live, config))
        least[i] = min(least[i], time.perf_counter() - began)
    if np.isinf(least[-2]):
        return None
    nodes, least = _NODES[np.isfinite(least)], least[np.isfinite(least)]
    # More nodes never take less time, whatever the noise says.
    matmuls = np.minimum.accumulate(least[::-1])[::-1]
    rest = _FIXED_SHARE * matmuls[0] + _SHARE_OF_EACH_NODE * matmuls[-1] * nodes / nodes[-1]
    return Cost(nodes, (matmuls + rest) * len(mlps) / len(timed))


@functools.partial(jax.jit, static_argnames="config")
def _run(mlps: list[Mlp], x: jax.Array, live: jax.Array, config: LayerConfig) -> jax.Array:
    return functools.reduce(lambda x, mlp: mlp(x, live, config), mlps, x)
