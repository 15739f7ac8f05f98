"""Regular expressions as trees. Patterns and schemas are both translated to these."""

import dataclasses
from collections.abc import Iterable
from typing import TypeAlias

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, sorted and not touching
Edge = tuple[int, int, int]  # the lowest symbol, the highest, and the next state

EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # Surrogates are not text.


@dataclasses.dataclass(frozen=True, eq=False)
class Characters:
    """Any one of them."""

    ranges: Ranges


@dataclasses.dataclass(frozen=True, eq=False)
class Concat:
    parts: "list[Expression]"


@dataclasses.dataclass(frozen=True, eq=False)
class Either:
    parts: "list[Expression]"


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    item: "Expression"
    least: int = 0
    most: int | None = None
    separator: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Subsequence:
    """From `least` to `most` of the parts, in their order, with every required one."""

    parts: "list[Expression]"
    required: list[bool]
    least: int
    most: int | None
    separator: str


@dataclasses.dataclass(frozen=True, eq=False)
class Dfa:
    """A deterministic automaton over characters, starting in state 0.

    Every state can reach an accepting one, so it has no states if it matches nothing.
    """

    edges: list[list[Edge]]
    accepting: list[bool]

    def matches(self, text: str) -> bool:
        state = 0 if self.edges else -1
        for code in map(ord, text):
            if state >= 0:
                state = next((to for low, high, to in self.edges[state] if low <= code <= high), -1)
        return state >= 0 and self.accepting[state]


@dataclasses.dataclass(frozen=True, eq=False)
class JsonString:
    """The quoted and escaped form of what `value` matches. The round counts up to `max_length`."""

    value: Dfa
    max_length: int | None


Expression: TypeAlias = str | Characters | Concat | Either | Repeat | Subsequence | Dfa | JsonString


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def clip(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple((max(a, low), min(b, high)) for a, b in ranges if a <= high and low <= b)


def complement(ranges: Ranges) -> Ranges:
    lows, highs = [0, *(b + 1 for _, b in ranges)], [*(a - 1 for a, _ in ranges), 0x10FFFF]
    return only_text(tuple((a, b) for a, b in zip(lows, highs, strict=True) if a <= b))


def only_text(ranges: Ranges) -> Ranges:
    return tuple(piece for part in EVERY_CHARACTER for piece in clip(ranges, *part))
