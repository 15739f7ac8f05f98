"""A regular expression for JSON that is valid under a schema.

outlines-core has a translation of its own, but what it matches need not validate, or even parse:
it skips the keywords that it lacks, concatenates `allOf`, and escapes neither names nor patterns.
"""

import json
import math
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError  # type: ignore[import-untyped]

from specjax.constraints._formats import FORMATS
from specjax.constraints._pattern import JSON_CHARACTER, json_string, literal, repeat

MAX_PATTERN = 1 << 20  # characters; references can double a pattern at every level
MAX_INTEGERS = 1024  # in a bounded range, which is written out
_OPEN_DEPTH = 2  # how deeply a value of no stated type may nest

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_SCALARS = {
    "null": "null",
    "boolean": "(?:true|false)",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?",
    "string": f'"{JSON_CHARACTER}*"',
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _BOUNDS,
}
_SUPPORTED = {"type", "enum", "const"}.union(*_KEYWORDS.values())
_ANNOTATIONS = {
    *("$schema", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "deprecated", "readOnly", "writeOnly"),
}


def schema_pattern(schema: Mapping[str, Any] | str) -> str:
    """In Rust's syntax. It matches only valid JSON, though not every way of writing it."""
    if not isinstance(schema, Mapping | str):
        raise TypeError(f"schema must be a dict or JSON text, got {type(schema).__name__}")
    try:
        root = json.loads(schema) if isinstance(schema, str) else dict(schema)
        root = json.loads(json.dumps(root, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not valid JSON: {error}") from None
    _check(root, "#")
    return _Translator(root).value(root, "#")


class _Translator:
    """Each method takes a subschema and `at`, the JSON pointer that an error names."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._targets: dict[str, str | None] = {"#": None}  # None while it is being translated

    def value(self, schema: Any, at: str) -> str:
        if schema is False:
            _refuse(at, "it is false, so no value is valid")
        rules = {} if schema is True else _rules(schema, at)
        pattern = self._translate_combinator(rules, at) or self._translate_keywords(rules, at)
        if len(pattern) > MAX_PATTERN:
            _refuse(at, f"its regular expression is past the limit of {MAX_PATTERN:,} characters")
        return pattern

    def _translate_combinator(self, rules: dict[str, Any], at: str) -> str | None:
        """The pattern of a schema that is made of others, or None."""
        keyword = next((key for key in ("$ref", "anyOf", "allOf", "oneOf") if key in rules), None)
        if keyword is None:
            return None
        if others := rules.keys() - {keyword}:
            _refuse(at, f"{_names(others)} cannot be enforced beside {keyword!r}")
        parts = rules[keyword]
        if keyword == "$ref":
            return self._translate_ref(parts, at)
        if keyword != "anyOf" and len(parts) > 1:
            advice = "use 'anyOf'" if keyword == "oneOf" else "merge them"
            _refuse(at, f"{keyword!r} of several schemas cannot be enforced; {advice}")
        return _either(self.value(part, f"{at}/{keyword}/{i}") for i, part in enumerate(parts))

    def _translate_ref(self, reference: str, at: str) -> str:
        if reference not in self._targets:
            if not reference.startswith("#/"):
                _refuse(at, f"'$ref' must point into the schema itself, got {reference!r}")
            target = self._root
            try:
                for step in urllib.parse.unquote(reference).split("/")[1:]:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                _refuse(at, f"'$ref' points to {reference!r}, which does not exist")
            _check(target, reference)
            self._targets[reference] = None
            self._targets[reference] = self.value(target, reference)
        return self._targets[reference] or _refuse(
            at, f"'$ref' to {reference!r} is recursive, which needs a grammar such as XGrammar's"
        )

    def _translate_keywords(self, rules: dict[str, Any], at: str) -> str:
        if unsupported := rules.keys() - _SUPPORTED:
            _refuse(at, f"{_names(unsupported)} cannot be enforced")
        if "const" in rules or "enum" in rules:
            return _enum_pattern(rules.get("enum", [rules.get("const")]), rules, at)
        implied = [kind for kind, keywords in _KEYWORDS.items() if keywords & rules.keys()]
        kinds = rules.get("type", implied)
        if not kinds:
            return _anything(_OPEN_DEPTH)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return _either(self._translate_type(kind, rules, at) for kind in kinds)

    def _translate_type(self, kind: str, rules: dict[str, Any], at: str) -> str:
        match kind:
            case "object":
                return self._object(rules, at)
            case "array":
                return self._array(rules, at)
            case "string":
                return _string(rules, at)
            case "integer" | "number" if _BOUNDS & rules.keys():
                return _enum_pattern(_integers(kind, rules, at), rules, at)
        return _SCALARS[kind]

    def _object(self, rules: dict[str, Any], at: str) -> str:
        properties, required = rules.get("properties", {}), set(rules.get("required", ()))
        if missing := required - properties.keys():
            _refuse(at, f"'required' names {_names(missing)}, which 'properties' lacks")
        others = rules.get("additionalProperties", True)
        if "properties" not in rules and others is not False:
            return _mapping(self._member(others, f"{at}/additionalProperties"))

        # `some` matches one or more of the members so far; `none` is whether all may be left out.
        some, none = "", True
        for name, schema in properties.items():
            member = f"{_json_literal(name)}: {self.value(schema, f'{at}/properties/{name}')}"
            if not some:
                some = member
            elif name in required:
                some = f"(?:{some}, )?{member}" if none else f"{some}, {member}"
            else:
                some = f"{some}(?:, {member})?"
                some = _either([some, member]) if none else some
            none &= name not in required
        return rf"\{{(?:{some}){'?' * none}\}}"

    def _array(self, rules: dict[str, Any], at: str) -> str:
        least, most = _limits(rules, "minItems", "maxItems", at)
        prefix = rules.get("prefixItems", [])[:most]
        items = rules.get("items", not prefix or least > len(prefix))
        if items is False and least > len(prefix):
            _refuse(at, "'minItems' is more than 'prefixItems' and 'items' allow")
        head = [self.value(item, f"{at}/prefixItems/{i}") for i, item in enumerate(prefix)]
        if items is False or most == len(prefix):
            return rf"\[{', '.join(head)}\]"
        item = self._member(items, f"{at}/items")
        return _sequence(head, item, least, most)

    def _member(self, schema: Any, at: str) -> str:
        """An item or a value of a container, which has used up one level of nesting."""
        return _anything(_OPEN_DEPTH - 1) if schema in (True, {}) else self.value(schema, at)


def _string(rules: dict[str, Any], at: str) -> str:
    given = _KEYWORDS["string"] & rules.keys()
    if len(given) > 1 and given & {"pattern", "format"}:
        _refuse(at, f"{_names(given)} cannot be enforced together; write them as one 'pattern'")
    if "format" in rules:
        if rules["format"] not in FORMATS:
            _refuse(at, f"'format' must be one of {_names(FORMATS)}, got {rules['format']!r}")
        return json_string(f"^(?:{FORMATS[rules['format']]})$")
    if "pattern" in rules:
        try:
            return json_string(rules["pattern"])
        except ValueError as error:
            _refuse(at, str(error))
    return f'"{repeat(JSON_CHARACTER, *_limits(rules, "minLength", "maxLength", at))}"'


def _enum_pattern(values: Iterable[Any], rules: dict[str, Any], at: str) -> str:
    """Those of `values` that the other rules admit."""
    # These hold subschemas, whose references the validator would fetch from anywhere.
    if nested := rules.keys() & {"properties", "additionalProperties", "items", "prefixItems"}:
        _refuse(at, f"{_names(nested)} cannot be enforced beside a list of values")
    try:
        valid = list(filter(Draft202012Validator(rules).is_valid, values))
    except re.error as error:
        _refuse(at, f"pattern {error.pattern!r} is not valid: {error}")
    return _either(map(_json_literal, valid)) if valid else _refuse(at, "no value is valid")


def _integers(kind: str, rules: dict[str, Any], at: str) -> range:
    low = rules.get("minimum", rules.get("exclusiveMinimum", -math.inf))
    high = rules.get("maximum", rules.get("exclusiveMaximum", math.inf))
    if kind != "integer" or high - low > MAX_INTEGERS:
        _refuse(
            at,
            f"{_names(_BOUNDS & rules.keys())} can be enforced only on an integer with a lower and "
            f"an upper bound at most {MAX_INTEGERS} apart",
        )
    return range(math.ceil(low), math.floor(high) + 1)


def _anything(depth: int) -> str:
    scalars = [pattern for kind, pattern in _SCALARS.items() if kind != "integer"]
    if depth == 0:
        return _either(scalars)
    inner = _anything(depth - 1)
    return _either([*scalars, _sequence([], inner, 0, None), _mapping(inner)])


def _sequence(head: list[str], item: str, least: int, most: int | None) -> str:
    """An array of `least` to `most` values: all of `head`, and then items."""
    optional = not head and least == 0
    head = head or [item]
    tail = repeat(f", {item}", max(least - len(head), 0), most and most - len(head))
    return rf"\[(?:{', '.join(head)}{tail}){'?' * optional}\]"


def _mapping(value: str) -> str:
    member = f"{_SCALARS['string']}: {value}"
    return rf"\{{(?:{member}(?:, {member})*)?\}}"


def _either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def _json_literal(value: Any) -> str:
    # A lone surrogate cannot be UTF-8, but JSON has an escape for it.
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return literal(text)


def _rules(schema: dict[str, Any], at: str) -> dict[str, Any]:
    """The keywords that rule some value out."""
    return {
        key: value
        for key, value in schema.items()
        if not (key in _ANNOTATIONS or key.startswith("x-"))
        # Below the root, an id would change what references mean.
        and (key, at) != ("$id", "#")
        and (key, value) != ("uniqueItems", False)
    }


def _limits(rules: dict[str, Any], low: str, high: str, at: str) -> tuple[int, int | None]:
    least, most = int(rules.get(low, 0)), int(rules[high]) if high in rules else None
    if most is not None and least > most:
        _refuse(at, f"{low!r} is above {high!r}, so no value is valid")
    return least, most


def _check(schema: Any, at: str) -> None:
    try:
        Draft202012Validator.check_schema(schema, format_checker=None)
    except SchemaError as error:
        at = "/".join([at, *map(str, error.absolute_path)])
        raise ValueError(f"schema is not valid at {at}: {error.message}") from None


def _names(keys: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(keys)))


def _refuse(at: str, why: str) -> NoReturn:
    raise ValueError(f"schema at {at}: {why}") from None
