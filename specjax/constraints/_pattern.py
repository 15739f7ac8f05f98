"""Translates a Python regular expression.

Python's own parser reads it, so that a pattern means what it means to `re` and a fault is named.
"""

import functools
import json
import re
import subprocess
import sys
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from specjax.constraints._budget import Budget
from specjax.constraints._expression import (
    EVERY_CHARACTER,
    Characters,
    Concat,
    Either,
    Expression,
    Ranges,
    Repeat,
    complement,
    only_text,
    union,
)

# Engines differ on whether these reach beyond ASCII. The narrow reading is used where one admits
# characters and the wide one where it bars them, so that the output suits every engine.
_NARROW = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": ((9, 13), (32, 32)),
}
_WIDE = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"[\s\ufeff]"}
_UNSUPPORTED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "AT": "a word boundary, or an anchor that is not at an end",
}
_STARTS, _ENDS = ("AT_BEGINNING", "AT_BEGINNING_STRING"), ("AT_END", "AT_END_STRING")
_ANY_TEXT = Repeat(Characters(EVERY_CHARACTER))
_LAST_CASED = 0x1FFFF  # No later character has a case.
_PROCESS_STEPS, _PROCESS_SECONDS = 5_000, 2


def whole_text(pattern: str, budget: Budget) -> Expression:
    """Matches the texts that `pattern` matches from end to end."""
    return _Translator(pattern, budget, padding="", lenient=False).translate()


def search(pattern: str, budget: Budget, *, lenient: bool = False) -> Expression:
    """Matches the texts in which every engine finds `pattern`; if `lenient`, some engine."""
    found = _Translator(pattern, budget, _ANY_TEXT, lenient).translate()
    # Python's `$` also matches before a last line break.
    return Concat([found, Repeat("\n", 0, 1)]) if lenient else found


def backtracking_search(pattern: str, text: str, budget: Budget) -> bool | None:
    """Whether `re` finds `pattern`. None if it is not valid, or if `re` takes too long.

    `re` has no time limit of its own, so it runs in a child process.
    """
    budget.spend(_PROCESS_STEPS)
    code = "import json, re, sys; print(bool(re.search(*json.load(sys.stdin))))"
    try:
        answer = subprocess.check_output(
            [sys.executable, "-I", "-S", "-c", code],
            input=json.dumps([pattern, text]).encode(),
            stderr=subprocess.DEVNULL,
            timeout=_PROCESS_SECONDS,
        )
    except subprocess.SubprocessError:
        return None
    return answer.strip() == b"True"


class _Translator:
    """`padding` is what may come before and after a match, where there is no anchor."""

    def __init__(self, pattern: str, budget: Budget, padding: Expression, lenient: bool) -> None:
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, got {type(pattern).__name__}")
        self._pattern, self._budget = pattern, budget
        self._padding, self._generous = padding, lenient

    def translate(self) -> Expression:
        self._budget.spend(6 * len(self._pattern))
        try:
            parsed = _parser.parse(self._pattern)
            return self._sequence(parsed, parsed.state.flags, first=True, last=True)
        except (re.error, OverflowError) as error:
            raise ValueError(f"pattern {self._pattern!r:.200} is not valid: {error}") from None
        except RecursionError:
            raise ValueError(f"pattern {self._pattern!r:.200} nests too deeply") from None

    def _sequence(self, items: Any, flags: int, first: bool, last: bool) -> Expression:
        """`first` and `last` say whether the items begin and end the whole pattern."""
        parts = [
            self._item(kind.name, value, flags, first and i == 0, last and i == len(items) - 1)
            for i, (kind, value) in enumerate(items)
        ]
        return Concat(parts or [self._padding] * (first or last))

    def _item(self, kind: str, value: Any, flags: int, first: bool, last: bool) -> Expression:
        item: Expression
        match kind:
            case "BRANCH":
                return Either([self._sequence(branch, flags, first, last) for branch in value[1]])
            case "SUBPATTERN":
                _, added, removed, items = value
                return self._sequence(items, (flags | added) & ~removed, first, last)
            case "LITERAL" | "NOT_LITERAL":
                item = self._one_of([(_parser.LITERAL, value)], kind == "NOT_LITERAL", flags)
            case "ANY":
                barred = [] if flags & re.DOTALL else [(_parser.LITERAL, ord("\n"))]
                item = self._one_of(barred, True, flags)
            case "IN":
                negated = value[0][0] is _parser.NEGATE
                item = self._one_of(value[negated:], negated, flags)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                body = self._sequence(items, flags, first=False, last=False)
                item = Repeat(body, least, None if most is _parser.MAXREPEAT else most)
            case "AT" if first and value.name in _STARTS:
                item, first = "", False
            case "AT" if last and value.name in _ENDS:
                item, last = "", False
            case _:
                raise ValueError(
                    f"pattern {self._pattern!r:.200} has {_UNSUPPORTED.get(kind, 'lookaround')}, "
                    "which a constraint cannot enforce"
                )
        return Concat([self._padding] * first + [item] + [self._padding] * last)

    def _one_of(self, members: list[Any], negated: bool, flags: int) -> Characters:
        wide, listed = negated != self._generous, []
        categories: list[tuple[int, int]] = []
        for kind, value in members:
            if kind is _parser.CATEGORY:
                opposite, name = "_NOT_" in value.name, value.name.rpartition("_")[2]
                ranges = _matching(_WIDE[name], 0x10FFFF) if wide != opposite else _NARROW[name]
                categories += complement(ranges) if opposite else ranges
            else:
                listed.append(value if kind is _parser.RANGE else (value, value))
        if listed and flags & re.IGNORECASE:
            spelled = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in union(listed))
            self._budget.spend(2000)
            listed += _matching(f"(?i{'a' if flags & re.ASCII else ''}:[{spelled}])", _LAST_CASED)
        self._budget.spend(2 + len(categories))
        ranges = union(listed + categories)
        return Characters(complement(ranges) if negated else only_text(ranges))


@functools.lru_cache(maxsize=256)
def _matching(one_character: str, last: int) -> Ranges:
    """The code points up to `last` that a pattern matches, as `re` has it."""
    text = np.arange(last + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return tuple((run.start(), run.end() - 1) for run in re.finditer(f"{one_character}+", text))
