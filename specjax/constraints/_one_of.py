"""Proves that what is written for one branch of a `oneOf` is valid under no other."""

from collections.abc import Iterator

from specjax.constraints._keywords import Branch, Keywords, bounds, counts, given, kind_of, types
from specjax.constraints._shapes import (
    Array,
    Location,
    Number,
    Object,
    Shape,
    Shapes,
    String,
    Values,
)

_KINDS = {String: {"string"}, Array: {"array"}, Object: {"object"}, Number: {"integer", "number"}}


class Disjointness:
    """It errs on the side of an overlap."""

    def __init__(self, keywords: Keywords, shapes: Shapes) -> None:
        self._keywords, self._shapes = keywords, shapes
        self._known: dict[tuple[Shape, Location], bool] = {}

    def require(self, shape: Shape, branch: Branch) -> None:
        # Listed values were checked against the other branches one by one.
        for one_of, rival in () if isinstance(shape, Values) else branch.rivals:
            if not self._rules_out((rival,), shape):
                one_of.refuse(
                    f"'oneOf' cannot be enforced, as a value for another branch may be valid under "
                    f"{rival.at} too; use 'anyOf', or tell the branches apart by a required 'const'"
                )

    def _rules_out(self, location: Location, shape: Shape) -> bool:
        """Whether no value of this shape is valid in the location."""
        if (shape, location) not in self._known:
            self._known[shape, location] = False  # A recursive schema proves nothing by itself.
            if isinstance(shape, Values):
                proven = not any(self._keywords.admits(location, v, True) for v in shape.values)
            else:
                branches = self._keywords.branches(location)
                proven = all(any(self._reasons(branch.parts, shape)) for branch in branches)
            self._known[shape, location] = proven
        return self._known[shape, location]

    def _rules_out_all(self, location: Location, written: Location) -> bool:
        return all(self._rules_out(location, shape) for shape in self._shapes[written])

    def _reasons(self, parts: Location, shape: Shape) -> Iterator[bool]:
        """Each is enough to show that no value of this shape is valid under all of `parts`."""
        keywords = self._keywords
        keywords.budget.spend(10 + sum(map(len, given(parts, "enum"))))
        kinds = types(parts).intersection(*(map(kind_of, own) for own in given(parts, "enum")))
        yield not kinds & _KINDS.get(type(shape), kinds)
        match shape:
            case Number(integer, low, high):
                their_low, their_high = bounds(parts, integer)
                yield high < their_low or their_high < low
            case String(patterns, least, most):
                yield _apart((least, most), counts(parts, "Length"))
                theirs = [
                    keywords.expression(part, pattern, True)
                    for part in parts
                    for pattern in given([part], "pattern")
                ]
                if patterns:
                    dfa = keywords.both(*patterns, *theirs)
                    yield not dfa.edges
                    for values in given(parts, "enum"):
                        yield not any(isinstance(v, str) and dfa.matches(v) for v in values)
            case Array(head, item, least, most):
                longest = len(head) if item is None else most
                yield _apart((max(least, len(head)), longest), counts(parts, "Items"))
                has_item = least > 0 or counts(parts, "Items")[0] > 0
                certain = [item] if not head and item is not None and has_item else head
                for index, written in enumerate(certain):
                    yield self._rules_out_all(keywords.item(parts, index), written)
            case Object(members, required, entries):
                needed = {name for own in given(parts, "required") for name in own}
                yield not entries and not needed <= members.keys()
                for name, written in members.items():
                    if name in required or name in needed:
                        yield self._rules_out_all(keywords.member(parts, name), written)


def _apart(first: tuple[int, int | None], second: tuple[int, int | None]) -> bool:
    pairs = (first, second), (second, first)
    return any(most is not None and most < least for (_, most), (least, _) in pairs)
