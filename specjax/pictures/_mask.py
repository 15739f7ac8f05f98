"""A tree's attention mask as a grid."""

from typing import Any

import numpy as np

from specjax._protocols import Block, Proposal
from specjax._state.outputs import Info
from specjax.pictures._picture import BLUE, CHARACTER, GREY, Picture, box, figure, label, svg
from specjax.pictures._tokens import display_width, get_tree, parse_tokenizer, row_of, token_label

_CELL = 16  # pixels


def mask(source: Info | Proposal | Block, tokenizer: Any = None, *, request: int = 0) -> Picture:
    """Which nodes of one request's tree each node sees. All see the committed text too.

    Args:
        source: a round's `Info`, a `Proposal` or a `Block`.
        tokenizer: anything with `decode(ids)`, or such a function. Without one, ids are shown.
        request: its row in the batch.
    """
    decode = parse_tokenizer(tokenizer)
    tokens, parents = get_tree(source, request)
    sees: dict[int, set[Any]] = {}
    if isinstance(source, Block):
        sees = {
            n: set(np.flatnonzero(row)) for n, row in enumerate(row_of(source.visible, request))
        }
    else:
        for node, parent in parents.items():
            sees[node] = sees.get(parent, set()) | {node}
    digits = len(str(max(parents, default=0)))
    names = [f"{node:{digits}} {token_label(tokens[node], decode)}" for node in parents]
    widest = max(map(display_width, names), default=0)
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
        lines.append(f"{name}{' ' * (widest - display_width(name))} {cells}")
    caption = "each row's node sees the committed text, and the nodes that are marked"
    plot = svg(left + side, side + _CELL, caption, shapes)
    return Picture(figure(plot, caption), "\n".join(lines))
