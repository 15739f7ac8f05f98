"""The `Cost` of a model with experts, whose pass reads more weights the more nodes it has."""

from collections.abc import Sequence

import numpy as np

from specjax._nn.experts import Experts
from specjax._state.cost import MAX_COSTED_NODES, Cost, tabulate

_NODES = np.unique(np.geomspace(1, MAX_COSTED_NODES, 64).round())


def experts_touched(nodes: np.ndarray, count: int, top_k: int) -> np.ndarray:
    """How many of `count` experts so many nodes touch on average, if each chooses at random."""
    return count * (1 - (1 - top_k / count) ** nodes)


def cost_with_experts(dense: Cost | None, mixtures: Sequence[Experts], bytes_read: int) -> Cost:
    """Each expert that is touched is a dense matmul, of the nodes that chose it.

    Args:
        dense: what a pass would cost if all its nodes chose the same experts.
        mixtures: one for each layer that has experts.
        bytes_read: the weights that one node is multiplied by, its experts' included.
    """
    table, count, top_k = tabulate(dense), mixtures[0].count, mixtures[0].top_k

    def dense_cost(nodes: np.ndarray) -> np.ndarray:
        return np.interp(nodes, np.arange(len(table)), table)

    share = sum(each.routed_bytes for each in mixtures) * top_k / count / bytes_read
    touched = experts_touched(_NODES, count, top_k)
    routed = touched / top_k * dense_cost(_NODES * top_k / touched)
    return Cost(_NODES, (1 - share) * dense_cost(_NODES) + share * routed)
