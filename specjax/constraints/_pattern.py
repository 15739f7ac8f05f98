"""Rewrites a Python regular expression in the syntax that outlines-core reads, which is Rust's.

Python's own parser reads it, so that a pattern means what it means to `re` and a fault is named.
"""

import re
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from specjax._grammar.automaton import MAX_STATES

_NOT_IN_JSON = r'"\\\x00-\x1F'
_JSON_ESCAPES = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
JSON_CHARACTER = rf'(?:[^{_NOT_IN_JSON}]|\\["\\nrt])'

# Engines differ on whether these reach beyond ASCII. The narrow reading is used where one admits
# characters and the wide one where it bars them, so that the output suits every engine.
_CATEGORIES = {
    "DIGIT": ("0-9", r"\d"),
    "WORD": ("0-9A-Za-z_", r"\w\pN"),
    "SPACE": (r"\t-\r\x20", r"\s\x1C-\x1F\x{FEFF}"),
}
_UNSUPPORTED = {
    "ASSERT": "lookaround",
    "ASSERT_NOT": "lookaround",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "AT": "a word boundary, or an anchor that is not at an end",
}
_SURROGATES = range(0xD800, 0xE000)
_STARTS, _ENDS = ("AT_BEGINNING", "AT_BEGINNING_STRING"), ("AT_END", "AT_END_STRING")


def whole_text(pattern: str) -> str:
    """Matches the texts that `pattern` matches from end to end."""
    return _Rewriter(pattern, in_json=False).rewrite()


def json_string(pattern: str) -> str:
    """Matches JSON strings, quoted and escaped, in whose value `pattern` can be found."""
    rewriter = _Rewriter(pattern, in_json=True)
    body = rewriter.rewrite()
    before, after = (
        "" if rewriter.anchors & {*end} else f"{JSON_CHARACTER}*" for end in (_STARTS, _ENDS)
    )
    return f'"{before}(?:{body}){after}"'


def literal(text: str) -> str:
    return "".join(_character(ord(character)) for character in text)


def repeat(pattern: str, least: int, most: int | None) -> str:
    _check_length(max(least, most or 0))
    return f"(?:{pattern}){{{least},{'' if most is None else most}}}"


def _check_length(length: int) -> None:
    """Fails fast on a length that would only make outlines-core hit its time limit."""
    if length > MAX_STATES:
        raise ValueError(
            f"the automaton is too large: counting to {length:,} is past the limit of "
            f"{MAX_STATES:,} states"
        )


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"


class _Rewriter:
    def __init__(self, pattern: str, in_json: bool) -> None:
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, got {type(pattern).__name__}")
        self.pattern, self.in_json = pattern, in_json
        self.anchors: set[str] = set()

    def rewrite(self) -> str:
        try:
            parsed = _parser.parse(self.pattern)
        except (re.error, OverflowError) as error:
            raise ValueError(f"pattern {self.pattern!r} is not valid: {error}") from None
        _check_length(parsed.getwidth()[0])
        return self._sequence(parsed, parsed.state.flags, first=True, last=True)

    def _sequence(self, items: Any, flags: int, first: bool, last: bool) -> str:
        """`first` and `last` say whether the items begin and end the whole pattern."""
        return "".join(
            self._item(kind.name, value, flags, first and i == 0, last and i == len(items) - 1)
            for i, (kind, value) in enumerate(items)
        )

    def _item(self, kind: str, value: Any, flags: int, first: bool, last: bool) -> str:
        match kind:
            case "LITERAL" | "NOT_LITERAL":
                return self._one_of([(_parser.LITERAL, value)], kind == "NOT_LITERAL", flags)
            case "ANY":
                barred = [] if flags & re.DOTALL else [(_parser.LITERAL, ord("\n"))]
                return self._one_of(barred, True, flags)
            case "IN":
                negated = value[0][0] is _parser.NEGATE
                return self._one_of(value[negated:], negated, flags)
            case "BRANCH":
                return f"(?:{'|'.join(self._sequence(b, flags, first, last) for b in value[1])})"
            case "SUBPATTERN":
                _, added, removed, items = value
                return f"(?:{self._sequence(items, (flags | added) & ~removed, first, last)})"
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                body = self._sequence(items, flags, first=False, last=False)
                return repeat(body, least, None if most is _parser.MAXREPEAT else most)
            case "AT" if (first and value.name in _STARTS) or (last and value.name in _ENDS):
                self.anchors.add(value.name)
                return ""
        what = _UNSUPPORTED.get(kind, "lookaround")
        raise ValueError(f"pattern {self.pattern!r} has {what}, which a constraint cannot enforce")

    def _one_of(self, members: list[Any], negated: bool, flags: int) -> str:
        """One character of a class; inside JSON, escaped where it has to be."""
        listed = "".join(_members(members, negated))
        characters = f"[{'^' * negated}{listed}]" if listed else r"[\s\S]"
        escapes = ""
        if self.in_json:
            characters = f"[{characters}--[{_NOT_IN_JSON}]]"
            for character, escape in _JSON_ESCAPES.items():
                if any(_holds(kind, value, character) for kind, value in members) != negated:
                    escapes += rf"|\\{escape}"
        ignores_case = flags & re.IGNORECASE and (negated or not flags & re.ASCII)
        return f"(?:(?{'i' if ignores_case else ''}:{characters}){escapes})"


def _members(members: list[Any], negated: bool) -> Iterator[str]:
    for kind, value in members:
        if kind is _parser.CATEGORY:
            opposite, name = _category(value)
            yield f"[{'^' * opposite}{_CATEGORIES[name][opposite != negated]}]"
            continue
        low, high = value if kind is _parser.RANGE else (value, value)
        # Surrogates are not text, and Rust refuses to name them.
        low = _SURROGATES.stop if low in _SURROGATES else low
        high = _SURROGATES.start - 1 if high in _SURROGATES else high
        yield f"{_character(low)}-{_character(high)}" if low <= high else r"[^\s\S]"


def _holds(kind: Any, value: Any, character: str) -> bool:
    """Whether a member of a class holds one of the characters that JSON escapes."""
    if kind is _parser.CATEGORY:
        opposite, name = _category(value)
        return (name == "SPACE" and character.isspace()) != opposite
    low, high = value if kind is _parser.RANGE else (value, value)
    return low <= ord(character) <= high


def _category(value: Any) -> tuple[bool, str]:
    return "_NOT_" in value.name, value.name.rpartition("_")[2]
