"""A round as a tree."""

import dataclasses
from typing import Any

from specjax._protocols import Block, Proposal
from specjax._state import Info
from specjax.pictures import _picture
from specjax.pictures._picture import BLUE, CHARACTER, GREY, ORANGE, Picture, counted
from specjax.pictures._tokens import columns, name_of, read_decode, read_tree, row_of

_COLOURS = {"accepted": BLUE, "bonus": ORANGE}
_ROW, _HEIGHT, _GAP, _PADDING = 26, 20, 26, 6  # pixels


@dataclasses.dataclass(eq=False)
class _Node:
    name: str
    role: str  # "root", "accepted", "bonus", or "" for any other draft
    parent: "_Node | None"
    children: list["_Node"] = dataclasses.field(default_factory=list)
    depth: int = 0
    row: int = 0

    @property
    def width(self) -> float:
        return columns(self.name) * CHARACTER + 2 * _PADDING


def tree(source: Info | Proposal | Block, tokenizer: Any = None, *, request: int = 0) -> Picture:
    """One request's tree. From a round's `Info` it also shows what was emitted.

    Args:
        tokenizer: anything with `decode(ids)`, or such a function. Without one, ids are shown.
    """
    decode = read_decode(tokenizer)
    tokens, parents = read_tree(source, request)
    if not parents:
        note = f"request {request} has no tree"
        return Picture(_picture.figure("", note), note)
    roles, caption, key = {0: "root"}, counted(len(parents) - 1, "draft"), []
    if isinstance(source, Info):
        path = [node for node in row_of(source.path, request) if node >= 0]
        roles |= dict.fromkeys(path[1:], "accepted")
        if path:
            # A budget or an EOS can end a round on a draft, and then there is no bonus.
            last = row_of(source.tokens, request)[len(path) - 1]
            same = (n for n, p in parents.items() if p == path[-1] and tokens[n] == last)
            node = next(same, len(tokens))
            roles[node] = "accepted" if node in parents else "bonus"
            tokens, parents[node] = [*tokens, last], path[-1]
        caption = f"{list(roles.values()).count('accepted')} of {caption} accepted"
        key = [(BLUE, "accepted"), (ORANGE, "bonus"), (GREY, "rejected")]

    nodes: dict[int, _Node] = {}
    for index, parent in parents.items():
        above = nodes.get(parent)
        nodes[index] = _Node(name_of(tokens[index], decode), roles.get(index, ""), above)
        if above is not None:
            above.children.append(nodes[index])
    ordered = _laid_out(nodes[0])
    return Picture(_picture.figure(_drawn(ordered, caption), caption, key), _printed(ordered))


def _laid_out(root: _Node) -> list[_Node]:
    """Depth first, with each first child on its parent's row. A chain is too deep to recurse."""
    ordered, waiting, row = [], [root], 0
    while waiting:
        ordered.append(node := waiting.pop())
        node.row, node.depth = row, node.parent.depth + 1 if node.parent else 0
        row += not node.children
        waiting += reversed(node.children)
    return ordered


def _printed(nodes: list[_Node]) -> str:
    lines = []
    indents = {nodes[0]: ""}  # what stands before the branches of a node's children
    for node in nodes:
        branch = ""
        if node.parent is not None:
            indent, last = indents[node.parent], node is node.parent.children[-1]
            branch = indent + ("└─ " if last else "├─ ")
            indents[node] = indent + ("   " if last else "│  ")
        lines.append(branch + node.name + (f"  ({node.role})" if node.role else ""))
    return "\n".join(lines)


def _drawn(nodes: list[_Node], description: str) -> str:
    lefts = [1.0]
    for depth in range(max(node.depth for node in nodes) + 1):
        lefts.append(lefts[-1] + max(n.width for n in nodes if n.depth == depth) + _GAP)
    faint: list[str] = []
    bold: list[str] = []  # drawn last, since branches share lines
    for node in nodes:
        x, y = lefts[node.depth], (node.row + 0.5) * _ROW
        colour, shapes = _COLOURS.get(node.role, GREY), []
        stroke = {"stroke": colour, "stroke_width": 2 if node.role else 1}
        if node.role == "bonus":
            stroke["stroke_dasharray"] = "4 2"
        if (parent := node.parent) is not None:
            start = f"M{lefts[parent.depth] + parent.width:.1f} {(parent.row + 0.5) * _ROW}"
            line = f"{start}H{x - _GAP / 2:.1f}V{y}H{x:.1f}"
            shapes.append(_picture.element("path", d=line, fill="none", **stroke))
        fill = {"fill": colour, "fill_opacity": 0.27 if node.role in _COLOURS else 0.1}
        shapes += [
            _picture.box(x, y - _HEIGHT / 2, node.width, _HEIGHT, rx=5, **fill, **stroke),
            _picture.label(x + _PADDING, y, node.name, opacity=1 if node.role else 0.75),
        ]
        (bold if node.role else faint).extend(shapes)
    height = (nodes[-1].row + 1) * _ROW
    return _picture.svg(lefts[-1] - _GAP + 2, height, description, faint + bold)
