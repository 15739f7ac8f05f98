"""Grammars for llguidance, which matches on the host what no automaton can hold."""

import functools
import json
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

import llguidance

from specjax._grammar.matcher import Grammar
from specjax.constraints._budget import Budget
from specjax.constraints._expression import Characters, Concat, Either, Expression, Repeat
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
from specjax.constraints._vocabulary import Vocabulary

_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# By default, an object with a few hundred optional properties would end in mid-output.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_STACK_BYTES = 1 << 28  # Only the part that is used takes memory.
_STACK_SIZE_LOCK = threading.Lock()
_LARGEST = 9e18  # llguidance keeps a bound's whole part in an int64.


def from_text(text: str, vocabulary: Vocabulary, force: bool, why: str) -> Grammar:
    """`text` is in Lark's syntax or in GBNF. `why` says why it is no automaton."""
    tokenizer = _tokenizer(vocabulary)
    options = json.dumps({"no_forcing": not force})
    lark = f"{llguidance.grammar_from('grammar', text)}\n%llguidance {options}\n"
    # llguidance recurses along a chain of rules, and a stack overflow would end the process.
    # The lock is released before the pool is waited for, so a slow grammar holds up no other.
    with ThreadPoolExecutor(1) as pool, _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiling = pool.submit(_new_parser, tokenizer, lark)
        finally:
            threading.stack_size(usual)
    matcher = compiling.result()
    if matcher.is_error():
        problem = matcher.get_error().partition("\n")[0]
        raise ValueError(
            f"the constraint needs llguidance ({why}), which refuses it: {problem:.300}"
        )
    last = next(
        token for token in reversed(range(len(vocabulary.pieces))) if vocabulary.pieces[token]
    )
    again = functools.partial(from_text, text, vocabulary, force, why)
    return Grammar(matcher, len(vocabulary.pieces), last, why, vocabulary.thinking, again)


def _new_parser(tokenizer: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=_LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # Some faults show only now.
    return matcher


def regex_grammar(expression: Expression) -> str:
    return f"start: /{regex_of(expression)}/"


def regex_of(expression: Expression) -> str:
    return _rust(expression, Budget())


def json_rule(shapes: Shapes, roots: Sequence[Shape] = ()) -> str:
    """A rule's body, for JSON in one of the shapes `roots`: by default the whole schema's."""
    writer = _SchemaWriter(shapes)
    root = writer.any_of(list(roots) or next(iter(shapes.values())))
    definitions = {str(i): writer.shape(shape) for i, shape in enumerate(writer.shapes)}
    return f"%json {json.dumps(root | {'$defs': definitions, 'x-guidance': _SPACING})}"


class _SchemaWriter:
    """Writes shapes back as a schema, with only keywords that llguidance enforces as we do.

    Given the original, it would read patterns and formats otherwise, and invent properties.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes: list[Shape] = []  # those that were referred to; it grows as they are written
        self._by_location, self._budget = shapes, Budget()
        self._numbers: dict[Shape, int] = {}

    def location(self, location: Location) -> dict[str, Any]:
        return self.any_of(self._by_location[location])

    def any_of(self, shapes: list[Shape]) -> dict[str, Any]:
        references = []
        for shape in shapes:
            if self._numbers.setdefault(shape, len(self.shapes)) == len(self.shapes):
                self.shapes.append(shape)
            references.append({"$ref": f"#/$defs/{self._numbers[shape]}"})
        return references[0] if len(references) == 1 else {"anyOf": references}

    def shape(self, shape: Shape) -> dict[str, Any]:
        rules: dict[str, Any] = {}
        match shape:
            case Values(values):
                return {"enum": values}
            case String(patterns, least, most):
                each = [{"pattern": self._pattern(pattern)} for pattern in patterns]
                rules = {"type": "string", "allOf": each or None} | _counts("Length", least, most)
            case Number(integer, low, high, step):
                rules = {
                    "type": "integer" if integer else "number",
                    "minimum": None
                    if low == -math.inf
                    else _as_float(max(low, -_LARGEST), ROUND_CEILING),
                    "maximum": None
                    if high == math.inf
                    else _as_float(min(high, _LARGEST), ROUND_FLOOR),
                    "multipleOf": step and float(step),
                }
                if not integer and not step and (cut := _truncated_bounds(rules, low, high)):
                    return {"anyOf": [_given(rules), {"enum": cut}]}
            case Array(head, item, least, most):
                rules = {
                    "type": "array",
                    "prefixItems": list(map(self.location, head)) or None,
                    "items": item is not None and self.location(item),
                } | _counts("Items", max(least, len(head)), most)
            case Object():
                rules = self._object(shape)
        return _given(rules)

    def _object(self, of: Object) -> dict[str, Any]:
        rules: dict[str, Any] = {
            "type": "object",
            "properties": {name: self.location(location) for name, location in of.members.items()},
            "required": sorted(of.required),
            "patternProperties": {},
            "additionalProperties": False,
        }
        for name, location in of.entries:
            if name.least or name.most is not None or len(name.patterns) > 1:
                raise ValueError("on the host, 'propertyNames' can hold only a pattern or a format")
            if name.patterns:
                rules["patternProperties"][self._pattern(name.patterns[0])] = self.location(
                    location
                )
            else:
                rules["additionalProperties"] = self.location(location)
        limited = of.most is not None and (of.entries or of.most < len(of.members))
        least = of.least if of.least > len(of.required) else 0
        return rules | _counts("Properties", least, of.most if limited else None)

    def _pattern(self, expression: Expression) -> str:
        return f"^{_rust(expression, self._budget)}$"


def _given(rules: dict[str, Any]) -> dict[str, Any]:
    return {keyword: value for keyword, value in rules.items() if value is not None}


def _truncated_bounds(rules: dict[str, Any], low: float, high: float) -> list[float]:
    """llguidance leaves out numbers that a bound begins with, such as 0.9 for one of 0.999."""
    texts = [f"{Decimal(repr(b)):f}" for b in (rules["minimum"], rules["maximum"]) if b]
    cut = {
        float(text[:end])
        for text in texts
        for end in range(text.find(".") + 2, len(text))
        if "." in text
    }
    return sorted(value for value in cut if low <= value <= high)


def _counts(what: str, least: int, most: int | None) -> dict[str, int | None]:
    return {f"min{what}": least or None, f"max{what}": most}


def _as_float(bound: float, inward: str) -> float:
    """llguidance reads a bound as a float, and may round outward past 15 digits."""
    return float(Context(15, inward).create_decimal(repr(bound)))


def _rust(expression: Expression, budget: Budget) -> str:
    """A pattern's expression, in the syntax of Rust's regex crate."""
    budget.spend()
    match expression:
        case str():
            return "".join(map(_escape, map(ord, expression)))
        case Characters(ranges):
            budget.spend(2 * len(ranges))
            listed = "".join(f"{_escape(low)}-{_escape(high)}" for low, high in ranges)
            return f"[{listed}]" if listed else r"[^\s\S]"
        case Concat(parts):
            return "".join(_rust(part, budget) for part in parts)
        case Either(parts):
            return f"(?:{'|'.join(_rust(part, budget) for part in parts)})"
    assert isinstance(expression, Repeat)
    most = "" if expression.most is None else expression.most
    return f"(?:{_rust(expression.item, budget)}){{{expression.least},{most}}}"


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"


class _TokenizerSource:
    """What `llguidance.TokenizerWrapper` reads.

    Its EOS is a token past the vocabulary, as the real ones are not known before a call.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # The byte 0xFF marks llguidance's special tokens. It is never part of UTF-8.
        self.tokens = [b"" if b"\xff" in piece else piece for piece in vocabulary.pieces]
        self.bos_token_id, self.eos_token_id = None, len(self.tokens)
        self.tokens.append(b"\xff<eos>")

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize(text)


@functools.lru_cache(maxsize=4)
def _tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TokenizerSource(vocabulary)))
