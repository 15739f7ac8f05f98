"""What is written for a schema, once its references and combinators are resolved.

An automaton and an llguidance grammar are both made from these, so they write the same JSON.
"""

import dataclasses
from fractions import Fraction
from typing import Any, TypeAlias

from specjax.constraints._expression import Expression
from specjax.constraints._subschema import Subschema

# A place for one value, given by the subschemas that all apply to it. With none, any value fits.
Location = tuple[Subschema, ...]


@dataclasses.dataclass(eq=False)
class Anything:
    pass


@dataclasses.dataclass(eq=False)
class Values:
    values: list[Any]


@dataclasses.dataclass(eq=False)
class String:
    patterns: list[Expression]  # which must all match the whole value
    least: int = 0
    most: int | None = None


@dataclasses.dataclass(eq=False)
class Number:
    integer: bool
    low: float  # Both are inclusive, and infinite where there is no bound.
    high: float
    step: Fraction | None


@dataclasses.dataclass(eq=False)
class Array:
    """All of `head`, then items."""

    head: list[Location]
    item: Location | None
    least: int
    most: int | None


@dataclasses.dataclass(eq=False)
class Object:
    """It has either `members`, or `entries` under names that the model chooses."""

    members: dict[str, Location]
    required: set[str]
    entries: list[tuple[String, Location]]
    least: int
    most: int | None


Shape: TypeAlias = Anything | Values | String | Number | Array | Object
# For each location the shapes that its value may have. The whole schema's location comes first.
Shapes = dict[Location, list[Shape]]


def locations_in(shape: Shape) -> list[Location]:
    match shape:
        case Array(head, item):
            return head if item is None else [*head, item]
        case Object(members, _, entries):
            return [*members.values(), *(location for _, location in entries)]
    return []
