"""The shapes for which a round compiles the target's pass."""

from typing import NamedTuple

import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._protocols import Target
from specjax._state.cost import pass_cost
from specjax._util.devices import on_cpu

_LARGE_BATCH = 8  # requests
_LARGE_BATCH_WIDTH = 8  # nodes
_WORTH_COMPILING = 1.25  # the least speed-up for which an accelerator compiles one more shape
_LARGEST_SHARE = 4  # in a packed pass, a request may have so many times the mean number of nodes


class PassShape(NamedTuple):
    width: int  # the most nodes of one request
    mean: int  # the whole batch has at most B times so many nodes


def compiled_shapes(
    target: Target, costs: np.ndarray, batch: int, nodes: int
) -> tuple[PassShape, ...]:
    """Ascending, for trees of up to `nodes` nodes."""
    stated = TargetCapabilities(target)
    smaller: tuple[int, ...] = (1, 4, 16, 64, 256)
    if stated.skips_padding:
        # Padding costs no arithmetic, but in a large batch the bookkeeping for it adds up.
        smaller = (1, _LARGE_BATCH_WIDTH) if batch >= _LARGE_BATCH else ()
    elif stated._packs_nodes and batch >= _LARGE_BATCH:
        smaller = (1, 2, *smaller[1:])
    means = (*(mean for mean in smaller if mean < nodes), nodes)
    if not (stated.skips_padding or on_cpu()):
        means = _worth_compiling(means, costs, batch)
    if not stated._packs_nodes:
        return tuple(PassShape(mean, mean) for mean in means)
    widths = (min(nodes, _LARGEST_SHARE * mean, 1 + batch * (mean - 1)) for mean in means)
    return tuple(map(PassShape, widths, means))


def narrowed(shapes: tuple[PassShape, ...], nodes: int) -> tuple[PassShape, ...]:
    """The same shapes for trees of only `nodes` nodes."""
    cut = (PassShape(min(width, nodes), min(mean, nodes)) for width, mean in shapes)
    return tuple(dict.fromkeys(cut))


def _worth_compiling(widths: tuple[int, ...], costs: np.ndarray, batch: int) -> tuple[int, ...]:
    """Leaves out each width that another nearly matches, however many drafts are accepted."""
    cost = {width: pass_cost(costs, np.array(batch * width)) for width in widths}
    # A width must be able to beat the narrower ones, when all its drafts are accepted...
    useful = [widths[0]]
    for width in widths[1:]:
        if width / cost[width] >= _WORTH_COMPILING * useful[-1] / cost[useful[-1]]:
            useful.append(width)
        elif cost[width] < _WORTH_COMPILING * cost[useful[-1]]:
            useful[-1] = width
    # ...and the wider ones, when none is.
    kept = [useful.pop()]
    for width in reversed(useful):
        if cost[kept[0]] >= _WORTH_COMPILING * cost[width]:
            kept.insert(0, width)
    return tuple(kept)
