"""An expression for the JSON text of a schema's shapes, spaced as `json.dumps` spaces it."""

import functools
import json
import math
from typing import Any

from specjax._grammar.automaton import NoAutomaton
from specjax.constraints import _numbers, _pattern
from specjax.constraints._budget import Budget
from specjax.constraints._byte_automaton import JSON_CHARACTERS
from specjax.constraints._expression import (
    Characters,
    Concat,
    Either,
    Expression,
    JsonString,
    Repeat,
    Subsequence,
)
from specjax.constraints._nfa import intersect, shortest_match
from specjax.constraints._shapes import (
    Anything,
    Array,
    Location,
    Number,
    Object,
    Shape,
    Shapes,
    String,
    Values,
)

_OPEN_DEPTH = 2  # how deeply a value of no stated type may nest
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?"


def json_expression(shapes: Shapes, budget: Budget, *, counted: bool) -> Expression:
    """If `counted`, the round counts a string's characters. Otherwise the states do."""
    return _Writer(shapes, budget, counted).value(next(iter(shapes)))


def is_any_json(shapes: Shapes) -> bool:
    """Whether the schema asks for no more than JSON, or any object or array."""
    inner = [shape for own in list(shapes.values())[1:] for shape in own]
    root = next(iter(shapes.values()))
    return any(
        isinstance(shape, Anything)
        or (isinstance(shape, Array) and not shape.head and shape.item is not None)
        or (isinstance(shape, Object) and bool(shape.entries))
        for shape in root
    ) and all(isinstance(shape, Anything) for shape in inner)


class _Writer:
    def __init__(self, shapes: Shapes, budget: Budget, counted: bool) -> None:
        self._shapes, self._budget, self._counted = shapes, budget, counted
        self._written: dict[Shape, Expression | None] = {}  # None while it is being written
        self._string = functools.cache(self._new_string)
        self._anything = functools.cache(self._new_anything)
        self._integer, self._number = (_pattern.whole_text(p, budget) for p in (_INTEGER, _NUMBER))

    def value(self, location: Location, depth: int = _OPEN_DEPTH) -> Expression:
        parts = []
        for shape in self._shapes[location]:
            if isinstance(shape, Anything):
                return self._anything(depth)
            if shape not in self._written:
                self._written[shape] = None
                self._written[shape] = self._shape(shape)
            if (written := self._written[shape]) is None:
                raise NoAutomaton(f"the schema at {location[0].at} is recursive")
            parts.append(written)
        return Either(parts)

    def _shape(self, shape: Shape) -> Expression:
        match shape:
            case Values(values):
                self._budget.spend(3 * len(values))
                return Either([json_text(value) for value in values])
            case String(patterns, least, most):
                return self._string(tuple(patterns), least, most)
            case Number(integer, low, high, step):
                if step and not integer:
                    raise NoAutomaton(f"'multipleOf' is {float(step)}, which is not an integer")
                if (low, high, step) == (-math.inf, math.inf, None):
                    return self._integer if integer else self._number
                return _numbers.between(low, high, integer, int(step or 1), self._budget)
            case Array():
                return Concat(["[", self._items(shape), "]"])
        assert isinstance(shape, Object)
        return Concat(["{", self._members(shape), "}"])

    def _new_string(
        self, patterns: tuple[Expression, ...], least: int, most: int | None
    ) -> Expression:
        characters = Repeat(Characters(JSON_CHARACTERS), least, None if self._counted else most)
        value = intersect([characters, *patterns], self._budget)
        # The round's count takes for granted that some value is short enough.
        if most is not None and shortest_match(value) > most:
            return Either([])
        return JsonString(value, most if self._counted else None)

    def _items(self, array: Array) -> Expression:
        head: list[Expression] = [
            part for location in array.head for part in (", ", self.value(location))
        ]
        if array.item is None:
            return Concat(head[1:])
        item = self.value(array.item, _OPEN_DEPTH - 1)
        if not head:
            return Repeat(item, array.least, array.most, ", ")
        listed = len(array.head)
        least, most = max(array.least - listed, 0), array.most and array.most - listed
        return Concat([*head[1:], Repeat(Concat([", ", item]), least, most)])

    def _members(self, of: Object) -> Expression:
        if of.entries:
            entries: list[Expression] = [
                Concat([self._shape(name), ": ", self.value(location, _OPEN_DEPTH - 1)])
                for name, location in of.entries
            ]
            return Repeat(Either(entries), of.least, of.most, ", ")
        members: list[Expression] = [
            Concat([json_text(name), ": ", self.value(location)])
            for name, location in of.members.items()
        ]
        least = of.least if of.least > len(of.required) else 0
        most = of.most if of.most is not None and of.most < len(members) else None
        return Subsequence(members, [name in of.required for name in of.members], least, most, ", ")

    def _new_anything(self, depth: int) -> Expression:
        string = self._string((), 0, None)
        parts = ["null", "true", "false", self._number, string]
        if depth:
            inner = self._anything(depth - 1)
            parts.append(Concat(["[", Repeat(inner, separator=", "), "]"]))
            parts.append(Concat(["{", Repeat(Concat([string, ": ", inner]), separator=", "), "}"]))
        return Either(parts)


def json_text(value: Any) -> str:
    # A lone surrogate cannot be UTF-8, but JSON has an escape for it.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
