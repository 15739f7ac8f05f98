"""Reads a JSON schema of any draft, and keeps the keywords that rule some value out."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import referencing
import referencing.exceptions
import referencing.jsonschema as drafts

from specjax.constraints._budget import Budget

MAX_CHARACTERS = 1 << 21
MAX_NESTING = 128  # of JSON's objects and arrays; a level of `properties` takes two

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_OLD_DRAFTS = (drafts.DRAFT3, drafts.DRAFT4, drafts.DRAFT6, drafts.DRAFT7)
_UNENFORCEABLE = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}
_UNENFORCEABLE_IN_DRAFT_3 = {"extends", "disallow", "divisibleBy"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


def _is_types(value: Any) -> bool:
    return all(kind in TYPES for kind in (value if value and isinstance(value, list) else [value]))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]
# What each keyword must be. Any other keyword is an annotation.
_FORMS: list[tuple[Iterable[str], str, Callable[[Any], bool]]] = [
    (["type"], f"one or a list of {', '.join(TYPES)}", _is_types),
    (["const"], "any value", lambda _: True),
    (["enum", "prefixItems", "allOf", "anyOf", "oneOf"], "a list", _is(list)),
    (["required"], "a list of names", _is_names),
    (["$ref", "pattern", "format"], "a string", _is(str)),
    (["minimum", "maximum"], "a number", is_number),
    (["exclusiveMinimum", "exclusiveMaximum"], "a number", _is(int, float, bool)),
    (["multipleOf"], "a positive number", lambda value: is_number(value) and value > 0),
    (_COUNTS, "a whole number from 0", _is_count),
    (["properties", "patternProperties", *_DEPENDENCIES], "an object", _is(dict)),
    (["additionalProperties", "additionalItems", "propertyNames"], "a schema", _is(dict, bool)),
    (["items"], "a schema", _is(dict, bool, list)),
]
_KEYWORDS = {keyword: (form, test) for keywords, form, test in _FORMS for keyword in keywords}


def read_schema(schema: Any, budget: Budget) -> "Subschema":
    """From a dict, a boolean, JSON text or a pydantic model."""
    if hasattr(schema, "model_json_schema"):
        schema = _pydantic_schema(schema)
    if not isinstance(schema, Mapping | str | bool):
        raise TypeError(
            f"schema must be a dict, JSON text or a pydantic model, got {type(schema).__name__}"
        )
    try:
        if isinstance(schema, str):
            schema = json.loads(schema.removeprefix("\ufeff"))
        _check_size(schema)
        root = json.loads(json.dumps(schema, allow_nan=False, default=_as_dict))
    except RecursionError:
        _too_deep()
    except _TooLarge:
        raise
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not valid JSON: {error}") from None
    dialect = root.get("$schema") if isinstance(root, dict) else None
    draft = drafts.specification_with(str(dialect), default=drafts.DRAFT202012)
    registry: Any = referencing.Registry().with_resource("", draft.create_resource(root))
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # `rules` names the fault.
        registry = registry.crawl()
    return _Document(draft, budget).subschema(root, "#", registry.resolver())


def _pydantic_schema(model: Any) -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Any:
            # The other branch is any string, or in some releases a pattern with lookahead.
            return super().decimal_schema(schema)["anyOf"][0]

    return model.model_json_schema(schema_generator=Generator)


class _TooLarge(ValueError):
    pass


def _check_size(schema: Any) -> None:
    """Before it is serialized, as a dict that holds the same dict twice doubles at each level."""
    pending, size = [(schema, 1)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            if depth > MAX_NESTING:
                _too_deep()
            pending += [(item, depth + 1) for item in value]
        size += 2 + (len(value) if isinstance(value, str | list | tuple) else 1)
        if size > MAX_CHARACTERS:
            raise _TooLarge(f"schema is past the limit of {MAX_CHARACTERS:,} characters")


def _too_deep() -> NoReturn:
    raise _TooLarge(f"schema nests more than the limit of {MAX_NESTING} levels deep") from None


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


class _Document:
    def __init__(self, draft: Any, budget: Budget) -> None:
        self.draft, self.budget = draft, budget
        self._known: dict[int, Subschema] = {}

    def subschema(self, source: Any, at: str, resolver: Any, entered: bool = False) -> "Subschema":
        """The same object however it is reached. `entered`: the resolver has its `$id` already."""
        if not isinstance(source, dict | bool):
            _invalid(at, f"a schema must be an object or a boolean, got {source!r:.80}")
        if isinstance(source, bool):
            return Subschema(self, source, at, resolver)
        if id(source) not in self._known:
            self.budget.spend(30)
            if not entered:
                with contextlib.suppress(AttributeError, TypeError, ValueError):  # not a URI
                    resolver = resolver.in_subresource(self.draft.create_resource(source))
            self._known[id(source)] = Subschema(self, source, at, resolver)
        return self._known[id(source)]


class Subschema:
    """`at` is its JSON pointer, for errors. It is read only if the output can reach it."""

    def __init__(self, document: _Document, source: Any, at: str, resolver: Any) -> None:
        self._document, self._source, self.at, self._resolver = document, source, at, resolver

    def refuse(self, why: str) -> NoReturn:
        raise ValueError(f"schema at {self.at}: {why}") from None

    @functools.cached_property
    def rules(self) -> dict[str, Any]:
        """Its keywords as draft 2020-12 has them, with a `Subschema` for each schema within.

        `type` is a list, `const` is part of `enum`, and `$ref` and dependencies are in `allOf`.
        """
        if isinstance(self._source, bool):
            return {} if self._source else {"enum": []}
        rules = self._checked()
        _upgrade(rules)
        for keyword in ("additionalProperties", "propertyNames", "items"):
            if keyword in rules:
                rules[keyword] = self._child(rules[keyword], keyword)
        for keyword in rules.keys() & {"properties", "patternProperties"}:
            rules[keyword] = {k: self._child(v, keyword, k) for k, v in rules[keyword].items()}
        for keyword in rules.keys() & {"prefixItems", "allOf", "anyOf", "oneOf"}:
            rules[keyword] = [self._child(v, keyword, i) for i, v in enumerate(rules[keyword])]
        if "$ref" in rules:
            rules["allOf"] = [self._resolve(rules.pop("$ref")), *rules.get("allOf", ())]
        return rules

    def _checked(self) -> dict[str, Any]:
        source, draft = self._source, self._document.draft
        if "$ref" in source and draft in _OLD_DRAFTS:  # They ignore whatever stands beside it.
            source = {"$ref": source["$ref"]}
        refused = _UNENFORCEABLE | (_UNENFORCEABLE_IN_DRAFT_3 if draft is drafts.DRAFT3 else set())
        refused &= source.keys() - (
            {"uniqueItems"} if source.get("uniqueItems") is False else set()
        )
        if refused:
            self.refuse(f"{names(refused)} cannot be enforced")
        rules = {keyword: value for keyword, value in source.items() if keyword in _KEYWORDS}
        for keyword, value in rules.items():
            form, test = _KEYWORDS[keyword]
            if not test(value):
                _invalid(f"{self.at}/{keyword}", f"it must be {form}, got {value!r:.80}")
        # pydantic and OpenAPI choose a branch by this property, even where it has a default.
        match source.get("discriminator"):
            case {"propertyName": str(tag)} if rules.keys() & {"oneOf", "anyOf"}:
                rules["required"] = [*rules.get("required", ()), tag]
        return rules

    def _child(self, source: Any, *steps: object) -> "Subschema":
        at = "/".join([self.at, *map(str, steps)])
        return self._document.subschema(source, at, self._resolver)

    def _resolve(self, reference: str) -> "Subschema":
        self._document.budget.spend(30)
        try:
            found = self._resolver.lookup(reference)
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
            if reference.startswith("#"):
                self.refuse(f"'$ref' points to {reference!r}, which does not exist")
            self.refuse(f"'$ref' must point into the schema itself, got {reference!r}")
        return self._document.subschema(found.contents, reference, found.resolver, entered=True)


def _upgrade(rules: dict[str, Any]) -> None:
    """Leaves one way to say each thing. The older forms are unambiguous, so no draft is asked."""
    if isinstance(rules.get("type"), str):
        rules["type"] = [rules["type"]]
    for keyword in rules.keys() & _COUNTS:
        rules[keyword] = int(rules[keyword])
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(rules.get(exclusive), bool) and rules.pop(exclusive) and bound in rules:
            rules[exclusive] = rules.pop(bound)
    additional = rules.pop("additionalItems", None)
    if isinstance(rules.get("items"), list):
        rules["prefixItems"] = rules.pop("items")
        if additional is not None:
            rules["items"] = additional
    also = []
    if "const" in rules:
        value = [rules.pop("const")]
        if rules.setdefault("enum", value) is not value:
            also.append({"enum": value})
    for keyword in _DEPENDENCIES:
        for name, then in rules.pop(keyword, {}).items():
            then = {"required": then} if isinstance(then, list) else then
            present = {"required": [name], "allOf": [then]}
            also.append({"anyOf": [{"properties": {name: False}}, present]})
    if also:
        rules["allOf"] = [*rules.get("allOf", ()), *also]


def names(keys: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(keys)))


def _invalid(at: str, why: str) -> NoReturn:
    raise ValueError(f"schema is not valid at {at}: {why}")
