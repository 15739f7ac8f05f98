"""Plots of acceptance by depth, and of a tree's mask."""

from typing import Any

import numpy as np

from specjax._protocols import Block, Proposal
from specjax._state import Info, Result
from specjax.pictures._picture import (
    BLUE,
    CHARACTER,
    GREY,
    Picture,
    box,
    counted,
    figure,
    label,
    svg,
)
from specjax.pictures._tokens import columns, name_of, on_host, read_decode, read_tree, row_of

_BAR, _BAR_CHARACTERS, _ROW, _CELL = 320, 30, 20, 16  # pixels, but for the second


def acceptance(*results: Result) -> Picture:
    """The share of rounds that accepted a draft at each depth, over all requests of `results`."""
    if not results:
        raise TypeError("acceptance needs at least one result")
    rounds = sum(int(np.sum(on_host("result", x, Result).rounds)) for x in results)
    counts = np.zeros(max(1, *(x.accepted_by_depth.shape[1] for x in results)), int)
    for result in results:
        own = np.asarray(result.accepted_by_depth).sum(0)
        counts[: len(own)] += own
    # Up to the first depth that no round reached.
    shares = counts[: np.count_nonzero(counts) + 1] / max(rounds, 1)
    caption = f"share of {counted(rounds, 'round')} that accepted a draft at each depth"
    names = [f"depth {depth}" for depth in range(1, len(shares) + 1)]
    left = (len(names[-1]) + 1) * CHARACTER
    shapes, lines = [], []
    for i, (name, share) in enumerate(zip(names, shares, strict=True)):
        top = i * _ROW
        shapes += [
            label(0, top + _ROW / 2, name),
            box(left, top + 3, _BAR, _ROW - 6, fill=GREY, fill_opacity=0.15),
            box(left, top + 3, _BAR * share, _ROW - 6, fill=BLUE),
            label(left + _BAR + 5 * CHARACTER, top + _ROW / 2, f"{share:.0%}", "end"),
        ]
        bar = "█" * round(share * _BAR_CHARACTERS)
        lines.append(f"{name:{len(names[-1])}} {share:4.0%} {bar}".rstrip())
    plot = svg(left + _BAR + 6 * CHARACTER, len(shares) * _ROW, caption, shapes)
    return Picture(figure(plot, caption), "\n".join(lines))


def mask(source: Info | Proposal | Block, tokenizer: Any = None, *, request: int = 0) -> Picture:
    """Which nodes of one request's tree each node sees. All see the committed text too.

    Args:
        tokenizer: anything with `decode(ids)`, or such a function. Without one, ids are shown.
    """
    decode = read_decode(tokenizer)
    tokens, parents = read_tree(source, request)
    sees: dict[int, set[Any]] = {}
    if isinstance(source, Block):
        sees = {
            n: set(np.flatnonzero(row)) for n, row in enumerate(row_of(source.visible, request))
        }
    else:
        for node, parent in parents.items():
            sees[node] = sees.get(parent, set()) | {node}
    digits = len(str(max(parents, default=0)))
    names = [f"{node:{digits}} {name_of(tokens[node], decode)}" for node in parents]
    widest = max(map(columns, names), default=0)
    left, side = (widest + 1) * CHARACTER, len(parents) * _CELL
    shapes, lines = [box(left, _CELL, side, side, fill=GREY, fill_opacity=0.15)], []
    for i, (node, name) in enumerate(zip(parents, names, strict=True)):
        top, seen = (i + 1) * _CELL, [other in sees[node] for other in parents]
        shapes += [
            label(0, top + _CELL / 2, name, style="white-space:pre"),
            label(left + (i + 0.5) * _CELL, _CELL / 2, str(node), "middle", font_size=9),
        ]
        for j in np.flatnonzero(seen):
            shapes.append(box(left + j * _CELL + 1, top + 1, _CELL - 2, _CELL - 2, fill=BLUE))
        cells = " ".join("■" if visible else "·" for visible in seen)
        lines.append(f"{name}{' ' * (widest - columns(name))} {cells}")
    caption = "each row's node sees the committed text, and the nodes that are marked"
    plot = svg(left + side, side + _CELL, caption, shapes)
    return Picture(figure(plot, caption), "\n".join(lines))
