"""From a JSON schema to the shapes that are written for it.

They hold only valid JSON, though not every way of writing it: an object has just the properties
that the schema names, in their order.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from specjax._grammar.automaton import NoAutomaton
from specjax.constraints import _pattern
from specjax.constraints._budget import Budget
from specjax.constraints._formats import FORMATS
from specjax.constraints._keywords import Branch, Keywords, bounds, counts, given, step, types
from specjax.constraints._nfa import shortest_match
from specjax.constraints._one_of import Disjointness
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
    locations_in,
)
from specjax.constraints._subschema import TYPES, read_schema

# A schema with no `type` gets a value of the types that its keywords are about.
_ABOUT = {
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames"}
    | {"required", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_MAX_LISTED = 1024  # multiples in a range; so few are quicker to list than to divide


def schema_shapes(schema: Any) -> Shapes:
    budget = Budget()
    try:
        return _Planner(Keywords(budget)).plan((read_schema(schema, budget),))
    except NoAutomaton as error:
        raise ValueError(f"schema is too large: {error}") from None
    except RecursionError:
        raise ValueError("schema has too long a chain of references") from None


class _Planner:
    def __init__(self, keywords: Keywords) -> None:
        self._keywords, self._budget = keywords, keywords.budget
        self._format = functools.cache(lambda f: _pattern.whole_text(FORMATS[f], self._budget))
        # A definition is worked out once, however many references lead to it.
        self._shapes_of = functools.cache(lambda branch: list(self._branch_shapes(branch)))

    def plan(self, root: Location) -> Shapes:
        branches: dict[Location, list[Branch]] = {}
        pending, seen = [root], set()
        for location in pending:
            if location not in branches:
                branches[location] = self._keywords.branches(location)
                for branch in (branch for branch in branches[location] if branch not in seen):
                    seen.add(branch)
                    pending += [s for shape in self._shapes_of(branch) for s in locations_in(shape)]
        shapes = {
            location: [shape for branch in own for shape in self._shapes_of(branch)]
            for location, own in branches.items()
        }
        shapes = self._without_impossible(shapes)
        disjointness = Disjointness(self._keywords, shapes)
        for location, own in branches.items():
            kept = set(shapes[location])
            for branch in own:
                for shape in filter(kept.__contains__, self._shapes_of(branch)):
                    disjointness.require(shape, branch)
        return shapes

    def _without_impossible(self, shapes: Shapes) -> Shapes:
        """Drops what needs a value that no JSON is valid for, such as one that never ends."""
        possible: set[Location] = set()

        def can_write(shape: Shape) -> bool:
            self._budget.spend(2 + len(locations_in(shape)) // 4)
            match shape:
                case Array(head, item, least):
                    return possible.issuperset([*head, item][:least])
                case Object(members, required, _, least):
                    count = sum(location in possible for location in locations_in(shape))
                    return count >= least and all(members[name] in possible for name in required)
            return True

        before = -1
        while before < len(possible):
            before = len(possible)
            for location in reversed(shapes):
                if location not in possible and any(map(can_write, shapes[location])):
                    possible.add(location)
        if (location := next(iter(shapes))) not in possible:
            _innermost(location, shapes, possible)[0].refuse("no value is valid")
        shapes = {location: list(filter(can_write, own)) for location, own in shapes.items()}
        for shape in dict.fromkeys(shape for own in shapes.values() for shape in own):
            if isinstance(shape, Array):
                head = list(itertools.takewhile(possible.__contains__, shape.head))
                ends = len(head) < len(shape.head) or shape.item not in possible
                shape.head, shape.item = head, None if ends else shape.item
            elif isinstance(shape, Object):
                shape.members = {
                    n: location for n, location in shape.members.items() if location in possible
                }
                shape.entries = [entry for entry in shape.entries if entry[1] in possible]
        return shapes

    def _branch_shapes(self, branch: Branch) -> Iterator[Shape]:
        parts = branch.parts
        self._budget.spend(20 + 10 * len(parts))
        if enums := given(parts, "enum"):
            values = [value for value in enums[0] if self._keywords.branch_admits(branch, value)]
            yield from [Values(values)] * bool(values)
            return
        keywords = {keyword for part in parts for keyword in part.rules}
        if keywords == {"format"} and not FORMATS.keys() & given(parts, "format"):
            keywords = set()
        if not keywords:
            yield Anything()
            return
        kinds = types(parts) if "type" in keywords else {k for k in _ABOUT if _ABOUT[k] & keywords}
        for kind in TYPES:
            if kind in kinds and not (kind == "integer" and "number" in kinds):
                yield from self._typed(kind, branch)

    def _typed(self, kind: str, branch: Branch) -> Iterator[Shape]:
        match kind:
            case "null" | "boolean":
                values: list[Any] = [None] if kind == "null" else [True, False]
                values = [value for value in values if self._keywords.branch_admits(branch, value)]
                yield from [Values(values)] * bool(values)
            case "integer" | "number":
                yield from self._number(branch, kind == "integer")
            case "string":
                yield from self._string(branch.parts)
            case "array":
                yield from self._array(branch.parts)
            case "object":
                yield from self._object(branch.parts)

    def _number(self, branch: Branch, integer: bool) -> Iterator[Shape]:
        multiple = step(branch.parts, integer)
        integer = integer or (multiple is not None and multiple.denominator == 1)
        low, high = bounds(branch.parts, integer)
        if multiple and integer and low > -math.inf and high < math.inf:
            first, last = -(-int(low) // int(multiple)), int(high) // int(multiple)
            if last - first < _MAX_LISTED:
                values = [n * int(multiple) for n in range(first, last + 1)]
                self._budget.spend(len(values))
                values = [v for v in values if self._keywords.branch_admits(branch, v)]
                yield from [Values(values)] * bool(values)
                return
        if low <= high:
            yield Number(integer, low, high, multiple)

    def _string(self, parts: Location, *patterns: Any) -> Iterator[String]:
        least, most = counts(parts, "Length")
        found = [*patterns, *(self._format(f) for f in given(parts, "format") if f in FORMATS)]
        for part in parts:
            found += [self._keywords.expression(part, p) for p in given([part], "pattern")]
        may_clash = len(found) + (most is not None) > 1
        shortest = max(least, shortest_match(self._keywords.both(*found)) if may_clash else 0)
        if shortest < (math.inf if most is None else most + 1):
            yield String(found, least, most)

    def _array(self, parts: Location) -> Iterator[Array]:
        least, most = counts(parts, "Items")
        if most is not None and least > most:
            return
        listed = max(map(len, given(parts, "prefixItems")), default=0)
        head = [self._keywords.item(parts, index) for index in range(listed)[:most]]
        item = self._keywords.item(parts, listed)
        # A tuple that says nothing of further items gets none, unless it is too short without.
        ends = most == len(head) or (bool(head) and not item and least <= len(head))
        yield Array(head, None if ends else item, least, most)

    def _object(self, parts: Location) -> Iterator[Object]:
        least, most = counts(parts, "Properties")
        naming = given(parts, "propertyNames")
        required = dict.fromkeys(name for own in given(parts, "required") for name in own)
        listed = (
            dict.fromkeys(name for own in given(parts, "properties") for name in own) | required
        )
        entries: list[tuple[String, Location]] = []
        if not listed and (least or not given(parts, "properties") or _describes_others(parts)):
            for branch in self._keywords.branches(naming):
                if branch.rivals:
                    naming[0].refuse("'oneOf' cannot be enforced within 'propertyNames'")
                if enums := given(branch.parts, "enum"):
                    listed |= dict.fromkeys(name for name in enums[0] if isinstance(name, str))
                elif "string" in types(branch.parts):
                    entries += self._entries(parts, branch.parts)
        members = {
            name: self._keywords.member(parts, name)
            for name in listed
            if self._keywords.admits(naming, name)
        }
        if entries and not members and least > 1:
            parts[0].refuse("'minProperties' above 1 cannot be enforced on names that may repeat")
        if required.keys() <= members.keys() and (
            most is None or max(least, len(required)) <= most
        ):
            yield Object(members, set(required), [] if members else entries, least, most)

    def _entries(self, parts: Location, naming: Location) -> Iterator[tuple[String, Location]]:
        """For each pattern its names, under every subschema that such a name might get."""
        patterns = [
            (part, pattern, schema)
            for part in parts
            for pattern, schema in part.rules.get("patternProperties", {}).items()
        ]
        if not patterns:
            yield from ((n, given(parts, "additionalProperties")) for n in self._string(naming))
        for part, pattern, _ in patterns:
            own = self._keywords.expression(part, pattern)
            location = given(
                [other for other in parts if other is not part], "additionalProperties"
            )
            for other, rival, schema in patterns:
                if self._keywords.both(own, self._keywords.expression(other, rival, True)).edges:
                    location += (schema,)
            yield from ((name, location) for name in self._string(naming, own))


def _describes_others(parts: Location) -> bool:
    """Whether an object's schema says what the properties that it does not name hold."""
    return bool(given(parts, "patternProperties")) or any(
        schema.rules for schema in given(parts, "additionalProperties")
    )


def _innermost(location: Location, shapes: Shapes, possible: set[Location]) -> Location:
    """Follows impossible values inward, to name the subschema that is at fault."""
    seen = set()
    while location not in seen:
        seen.add(location)
        for shape in shapes[location]:
            inner = locations_in(shape)
            if isinstance(shape, Object):
                inner = [own for name, own in shape.members.items() if name in shape.required]
            location = next((own for own in inner if own not in possible), location)
    return location
