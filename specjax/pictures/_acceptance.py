"""A plot of acceptance by depth."""

import numpy as np

from specjax._state.outputs import Result
from specjax.pictures._picture import (
    BLUE,
    CHARACTER,
    GREY,
    Picture,
    box,
    figure,
    format_count,
    label,
    svg,
)
from specjax.pictures._tokens import check_concrete

_BAR, _ROW = 320, 20  # pixels
_BAR_CHARACTERS = 30


def acceptance(*results: Result) -> Picture:
    """The share of rounds that accepted a draft at each depth, over all requests of `results`."""
    if not results:
        raise TypeError("acceptance needs at least one result")
    rounds = sum(int(np.sum(check_concrete("result", x, Result).rounds)) for x in results)
    counts = np.zeros(max(1, *(x.accepted_by_depth.shape[1] for x in results)), int)
    for result in results:
        own = np.asarray(result.accepted_by_depth).sum(0)
        counts[: len(own)] += own
    # Up to the first depth that no round reached.
    shares = counts[: np.count_nonzero(counts) + 1] / max(rounds, 1)
    caption = f"share of {format_count(rounds, 'round')} that accepted a draft at each depth"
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
