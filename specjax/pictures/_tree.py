"""A round as a tree."""

import dataclasses
from typing import Any

from specjax._protocols import Block, Proposal
from specjax._state.outputs import Info
from specjax.ops import Accepted
from specjax.pictures import _picture
from specjax.pictures._picture import BLUE, CHARACTER, GREY, ORANGE, Picture, format_count
from specjax.pictures._tokens import (
    check_concrete,
    display_width,
    get_tree,
    parse_tokenizer,
    row_of,
    token_label,
)

# By role: the colour, and the opacity of the fill.
_STYLES = {
    "root": ("currentColor", 0),
    "accepted": (BLUE, 0.27),
    "bonus": (ORANGE, 0.27),
    "draft": (GREY, 0.1),
}
_ROW, _HEIGHT, _GAP, _PADDING = 26, 20, 26, 6  # pixels


@dataclasses.dataclass(eq=False)
class _Node:
    """Making one adds it to its parent's children."""

    token: int
    parent: "_Node | None"
    role: str  # a key of `_STYLES`
    children: list["_Node"] = dataclasses.field(default_factory=list)
    name: str = ""
    depth: int = 0
    row: int = 0

    def __post_init__(self) -> None:
        if self.parent is not None:
            self.parent.children.append(self)

    @property
    def width(self) -> float:
        return display_width(self.name) * CHARACTER + 2 * _PADDING


def tree(
    source: Info | Proposal | Block,
    tokenizer: Any = None,
    *,
    request: int = 0,
    accepted: Accepted | None = None,
) -> Picture:
    """One request's tree. From a round's `Info` it also shows what was emitted.

    Args:
        source: a round's `Info`, a `Proposal` or a `Block`.
        tokenizer: anything with `decode(ids)`, or such a function. Without one, ids are shown.
        request: its row in the batch.
        accepted: what `ops.verify_greedy` or the like emitted from this tree, to show that too.
    """
    decode = parse_tokenizer(tokenizer)
    tokens, parents = get_tree(source, request)
    outcome = source if accepted is None else check_concrete("accepted", accepted, Accepted)
    if not parents:
        note = f"request {request} has no tree"
        return Picture(_picture.figure("", note), note)
    nodes: dict[int, _Node] = {}
    for index, parent in parents.items():
        nodes[index] = _Node(tokens[index], nodes.get(parent), "draft" if index else "root")
    caption, key = format_count(len(nodes) - 1, "draft"), []
    if isinstance(outcome, Info | Accepted):
        _mark(nodes, row_of(outcome.path, request), row_of(outcome.tokens, request))
        caption = f"{sum(n.role == 'accepted' for n in nodes.values())} of {caption} accepted"
        key = [(BLUE, "accepted"), (ORANGE, "bonus"), (GREY, "rejected")]
    ordered = _lay_out(nodes[0])
    for node in ordered:
        node.name = token_label(node.token, decode)
    html = _picture.figure(_render_svg(ordered, caption), caption, key)
    return Picture(html, _render_text(ordered))


def _mark(nodes: dict[int, _Node], path: list[int], emitted: list[int]) -> None:
    """Gives the path's drafts their role, and appends the bonus token."""
    path = [index for index in path if index >= 0]
    if not path:
        return
    end = None
    for index in path:
        if index not in nodes or nodes[index].parent is not end:
            raise ValueError(f"accepted must come from this tree, which has no path {path}")
        end = nodes[index]
        end.role = "accepted" if index else "root"
    # A budget or an EOS can end a round on a draft, and then there is no bonus.
    last, end = emitted[len(path) - 1], nodes[path[-1]]
    if draft := next((child for child in end.children if child.token == last), None):
        draft.role = "accepted"
    else:
        _Node(last, end, "bonus")


def _lay_out(root: _Node) -> list[_Node]:
    """Depth first, with each first child on its parent's row. A chain is too deep to recurse."""
    ordered, waiting, row = [], [root], 0
    while waiting:
        ordered.append(node := waiting.pop())
        node.row, node.depth = row, node.parent.depth + 1 if node.parent else 0
        row += not node.children
        waiting += reversed(node.children)
    return ordered


def _render_text(nodes: list[_Node]) -> str:
    lines = []
    indents = {nodes[0]: ""}  # what stands before the branches of a node's children
    for node in nodes:
        branch = ""
        if node.parent is not None:
            indent, last = indents[node.parent], node is node.parent.children[-1]
            branch = indent + ("└─ " if last else "├─ ")
            indents[node] = indent + ("   " if last else "│  ")
        lines.append(branch + node.name + ("" if node.role == "draft" else f"  ({node.role})"))
    return "\n".join(lines)


def _render_svg(nodes: list[_Node], description: str) -> str:
    lefts = [1.0]
    for depth in range(max(node.depth for node in nodes) + 1):
        lefts.append(lefts[-1] + max(n.width for n in nodes if n.depth == depth) + _GAP)
    faint: list[str] = []
    bold: list[str] = []  # drawn last, since branches share lines
    for node in nodes:
        x, y = lefts[node.depth], (node.row + 0.5) * _ROW
        (colour, opacity), plain, shapes = _STYLES[node.role], node.role == "draft", []
        stroke = {"stroke": colour, "stroke_width": 1 if plain else 2}
        if node.role == "bonus":
            stroke["stroke_dasharray"] = "4 2"
        if (parent := node.parent) is not None:
            start = f"M{lefts[parent.depth] + parent.width:.1f} {(parent.row + 0.5) * _ROW}"
            line = f"{start}H{x - _GAP / 2:.1f}V{y}H{x:.1f}"
            shapes.append(_picture.element("path", d=line, fill="none", **stroke))
        fill = {"fill": colour, "fill_opacity": opacity}
        shapes += [
            _picture.box(x, y - _HEIGHT / 2, node.width, _HEIGHT, rx=5, **fill, **stroke),
            _picture.label(x + _PADDING, y, node.name, opacity=0.75 if plain else 1),
        ]
        (faint if plain else bold).extend(shapes)
    height = (nodes[-1].row + 1) * _ROW
    return _picture.svg(lefts[-1] - _GAP + 2, height, description, faint + bold)
