"""What a round costs, by the number of nodes in its pass."""

from typing import Any

import jax
import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._protocols import Target
from specjax._util.checks import Arguments, is_traced
from specjax._util.records import record


@record
class Cost:
    """The time of a round by the number of nodes in its pass, over the whole batch.

    Only ratios matter. Times between two entries are interpolated, and past the last one they
    continue along the last slope.

    Attributes:
        nodes: [K], ascending; K is at least 2.
        seconds: [K], the time for each.
    """

    nodes: Any
    seconds: Any


# Without a measurement: XLA's CPU matmul pays for every node, an accelerator's hardly for the first
# hundred.
_XLA_ON_CPU = Cost((1, 4, 8, 16, 32), (1.0, 1.2, 1.4, 1.8, 2.7))
_ACCELERATOR = Cost((1, 16, 64, 128, 256), (1.0, 1.05, 1.15, 1.4, 2.4))
MAX_COSTED_NODES = 2048
COSTED_CONTEXT = 400  # the tokens of context that a `Cost` is taken to hold for
SMALLEST_COSTED_MODEL = 1 << 25  # bytes; a smaller model's time does not follow its size


def pass_cost(costs: Any, nodes: Any) -> Any:
    """Of passes of so many `nodes` in all, by a `cost_table`. NumPy arrays give a NumPy array."""
    return costs[nodes.clip(max=MAX_COSTED_NODES)] * (nodes / MAX_COSTED_NODES).clip(1)


def backend_cost() -> Cost:
    return _XLA_ON_CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def cost_table(cost: Cost | None, target: Target) -> np.ndarray:
    return tabulate(TargetCapabilities(target).cost if cost is None else cost)


def tabulate(cost: Cost | None) -> np.ndarray:
    """The time for every node count up to `MAX_COSTED_NODES`, so that no cost changes a shape."""
    nodes, seconds = parse_cost(backend_cost() if cost is None else cost)
    every = np.arange(MAX_COSTED_NODES + 1)
    slope = max(0, (seconds[-1] - seconds[-2]) / (nodes[-1] - nodes[-2]))
    table = np.interp(every, nodes, seconds) + slope * (every - nodes[-1]).clip(0)
    return (table / seconds[0]).astype(np.float32)


def parse_cost(cost: Cost) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(cost, Cost):
        raise TypeError(f"cost must be a specjax.Cost, got {type(cost).__name__}")
    if is_traced(cost):
        raise TypeError("cost must be concrete: close over it instead of passing it through jit")
    nodes, seconds = np.asarray(cost.nodes, float), np.asarray(cost.seconds, float)
    arguments = Arguments()
    arguments.shape("cost.nodes", nodes.shape, "K")
    arguments.shape("cost.seconds", seconds.shape, "K")
    if len(nodes) < 2 or not (np.diff(nodes) > 0).all():
        raise ValueError(f"cost.nodes must be two or more ascending counts, got {nodes.tolist()}")
    if not (np.isfinite(seconds) & (seconds > 0)).all():
        raise ValueError(f"cost.seconds must be positive and finite, got {seconds.tolist()}")
    return nodes, seconds
