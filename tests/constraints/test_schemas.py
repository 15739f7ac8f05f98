"""Whatever is written for a schema is valid to jsonschema, on the device and on the host."""

import datetime
import decimal
import enum
import ipaddress
import json
import time
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from support.constraint_walks import accepts, random_texts, write_tokenizer

from specjax import constraints
from specjax._grammar.automaton import NoAutomaton
from specjax.constraints import Automaton, Grammar, _compile


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=[Automaton, Grammar], ids=["device", "host"])
def compiled(request, model, monkeypatch):
    """Compiles a schema that an automaton can hold: as one, or as if it were too large."""

    def too_large(*_):
        raise NoAutomaton("it is too large")

    def compile_schema(schema):
        constraint = constraints.json_schema(schema, model)
        assert isinstance(constraint, request.param)
        return constraint

    if request.param is Grammar:
        monkeypatch.setattr(_compile, "_automaton", too_large)
    return compile_schema


def obj(required=None, **properties):
    required = list(properties if required is None else required)
    return {"type": "object", "properties": properties, "required": required}


def validator(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=jsonschema.FormatChecker())


def check(constraint, schema, *examples):
    for example in examples:
        assert accepts(constraint, json.dumps(example, ensure_ascii=False))
    for text in random_texts(constraint, 20):
        validator(schema).validate(json.loads(text))


NULL, STRING, INTEGER = ({"type": kind} for kind in ("null", "string", "integer"))
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SCHEMAS = [
    (obj(a={}, b={"type": ["integer", "null"]}), {"a": [{"k": -1.5}], "b": None}),
    (obj(["c"], a=NULL, b=NULL, c=NULL, d=NULL), {"b": None, "c": None}),
    (obj([], a=NULL, b=NULL, c=NULL), {"a": None, "c": None}),
    (obj(["b"], a=NULL), {"b": 1}),
    (obj(a=NULL) | {"additionalProperties": {"not": NULL}}, {"a": None}),
    (obj([], a=NULL, b=NULL, c=NULL) | {"maxProperties": 1}, {"b": None}),
    (obj([], a=NULL, b=NULL) | {"dependentRequired": {"a": ["b"]}}, {"b": None}),
    (obj(**{'q"\\é\n': {"const": {'k"': [1, 10**30]}}}), {'q"\\é\n': {'k"': [1, 10**30]}}),
    ({"type": "object", "additionalProperties": {"type": "number"}}, {"a": 1e20, "": 0}),
    ({"patternProperties": {"^x[a-c]$": INTEGER}, "additionalProperties": False}, {"xa": 1}),
    ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NULL}, {"b": None}),
    ({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2}, "a"),
    ({"type": "string", "minLength": 2, "maxLength": 3}, 'é"\n'),
    ({"type": "string", "maxLength": 2000}, "é" * 2000),
    ({"type": "string", "pattern": r'^(a|.\s[^x]\\")$'}, '"\t\\\\"'),
    ({"type": "string", "pattern": "^ab"}, "abc"),
    ({"pattern": "^[a-c]+-[0-9]{2}$", "minLength": 5, "maxLength": 6}, "abc-12"),
    ({"pattern": "bc", "maxLength": 4}, "aabc"),
    ({"anyOf": [{"maxLength": 2}, {"pattern": "^a+$", "maxLength": 4}]}, "aaaa"),
    ({"items": {"maxLength": 2}, "minItems": 3}, ["ab", "", "c"]),
    ({"type": "integer", "exclusiveMinimum": -6, "maximum": 30, "multipleOf": 3}, 27),
    ({"type": "integer", "minimum": 0, "multipleOf": 7}, 7007),
    ({"items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}, [True, False, True]),
    ({"type": "array", "maxItems": 0}, []),
    ({"prefixItems": [NULL, {"const": 1}], "items": {"const": 2}, "maxItems": 3}, [None, 1, 2]),
    ({"$defs": {"a/b": NULL}, "anyOf": [{"$ref": "#/$defs/a~1b"}, {"allOf": [obj()]}]}, {}),
    ({"allOf": [obj(a=INTEGER), obj(a={"minimum": 3}, b=NULL)]}, {"a": 3, "b": None}),
    ({"oneOf": [STRING, INTEGER, {"items": NULL, "type": "array"}]}, [None]),
    ({"type": "integer", "oneOf": [{"maximum": 3}, {"minimum": 9}]}, 9),
    ({"oneOf": [obj(k={"const": 1}, v=NULL), obj(k={"const": 2})]}, {"k": 2}),
    ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, 3),
    (STRING | {"id": "x", "self": {"not": 1}, "maxlength": 1, "format": "colour"}, "abc"),
    (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3}, 2),
    (DRAFT_4 | {"items": [NULL], "additionalItems": INTEGER}, [None, 1]),
    (
        DRAFT_7
        | obj(a={"$ref": "#n", "type": "string"})
        | {"definitions": {"n": NULL | {"$id": "#n"}}},
        {"a": None},
    ),
    ({"format": "date"}, "2024-02-29"),
    ({"format": "date-time"}, "2023-12-31T23:59:59.5+01:00"),
    ({"format": "email"}, "a.b@example.org"),
    ({"format": "uri", "maxLength": 2083}, "https://example.org/a?b=%20#c"),
    ({"format": "ipv4"}, "10.0.255.1"),
    ({"format": "ipv6"}, "fe80::1"),
    ({"format": "regex"}, "^[a-z]+$"),
    ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
]


@pytest.mark.parametrize(("schema", "example"), SCHEMAS, ids=lambda value: f"{value!a:.40}")
def test_every_finished_output_validates(compiled, schema, example):
    check(compiled(schema), schema, example)


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"minimum": 1, "maximum": 65535},
        {"minimum": 0, "maximum": 1},
        {"exclusiveMinimum": 0, "exclusiveMaximum": 10},
        {"maximum": -9.5},
        {"minimum": -1e30, "maximum": 2**64 - 1},
        {"minimum": -100.25, "exclusiveMaximum": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_is_allowed_just_if_it_is_within_its_bounds(compiled, kind, bounds):
    schema = {"type": kind, **bounds}
    constraint = compiled(schema)
    magnitudes = [0, 1, 2, 9, 10, 11, 99, 100, 101, 65535, 65536, 700000]
    magnitudes += [0.001, 0.09, 0.1, 0.11, 0.999, 1.001, 9.49, 9.5, 9.51, 100.25, 100.251]
    for value in {sign * magnitude for magnitude in magnitudes for sign in (1, -1)}:
        assert accepts(constraint, str(value)) == validator(schema).is_valid(value), value
    check(constraint, schema)


def test_a_number_that_would_round_to_an_exclusive_bound_is_barred(compiled):
    constraint = compiled({"type": "number", "minimum": 0, "exclusiveMaximum": 1})
    assert accepts(constraint, "0." + "9" * 15) and not accepts(constraint, "0." + "9" * 17)


def test_a_long_string_ends_at_its_limit(compiled):
    constraint = compiled({"type": "string", "maxLength": 2000})
    assert not accepts(constraint, json.dumps("a" * 2001))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(pydantic.BaseModel):
    value: pydantic.NonNegativeInt
    children: list["Tree"] = pydantic.Field(max_length=2)


FIELDS = {
    "union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "optional": Cat | None,
    "enum": enum.Enum("Colour", ["RED", "GREEN"]),
    "code": Annotated[str, pydantic.Field(pattern=r"^[A-Z]+\d$", max_length=5)],
    "tuple": tuple[int, bool],
    "dict": dict[str, pydantic.PositiveFloat],
    "any": Any,
    "url": pydantic.HttpUrl,
    "any url": pydantic.AnyUrl,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": pydantic.AwareDatetime,
    "timedelta": datetime.timedelta,
    "decimal": decimal.Decimal,
    "address": pydantic.IPvAnyAddress,
    "network": pydantic.IPvAnyNetwork,
    "interface": ipaddress.IPv6Interface,
    "base64": pydantic.Base64Bytes,
    "path": Path,
    "secret": pydantic.SecretStr,
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_pydantic_model_reads_what_is_written_for_it(model, name):
    kind = pydantic.create_model("Model", field=(FIELDS[name], ...))
    constraint = constraints.json_schema(kind, model)
    assert isinstance(constraint, Automaton)
    for text in random_texts(constraint, 20):
        kind.model_validate_json(text)


def test_a_recursive_model_is_matched_on_the_host(model):
    constraint, tree = constraints.json_schema(Tree, model), Tree(value=0, children=[])
    for value in range(30):
        tree = Tree(value=value, children=[tree])
    assert isinstance(constraint, Grammar)
    check(constraint, Tree.model_json_schema(), tree.model_dump())


@pytest.mark.parametrize("schema", [{}, {"type": "object"}])
def test_any_json_nests_to_any_depth_on_the_host(model, schema):
    constraint = constraints.json_schema(schema, model)
    check(constraint.unbounded, schema, {"a": [[[{"b": [[1.5, "c"]]}]]]})
    check(constraint, schema, {"a": [1]})


def test_a_fractional_multiple_is_enforced_on_the_host(model):
    schema = {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9}
    check(constraints.json_schema(schema, model), schema, 1.75)


@pytest.mark.parametrize(
    ("schema", "example", "keyword"),
    [
        (
            obj([], a=NULL, b=NULL, c=NULL) | {"minProperties": 2},
            {"a": None, "c": None},
            "Properties",
        ),
        ({"propertyNames": {"maxLength": 2}, "additionalProperties": NULL}, {"ab": None}, "Names"),
    ],
)
def test_what_only_the_device_enforces_is_refused_on_the_host(model, schema, example, keyword):
    check(constraints.json_schema(schema, model), schema, example)
    with pytest.raises(ValueError, match=keyword):
        constraints.json_schema(obj(["a"], a=schema, b={"$ref": "#"}), model)


def test_text_with_a_byte_order_mark_and_other_line_ends_reads_like_clean_text(model):
    saved = "\ufeff" + json.dumps(obj(a=NULL), indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    assert set(random_texts(constraints.json_schema(saved, model), 3)) == {'{"a": null}'}


def nested(levels):
    return obj(a=nested(levels - 1)) if levels else NULL


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "not valid JSON"),
        ({"const": float("nan")}, "not valid JSON"),
        (obj(a={"type": "text"}), "not valid at #/properties/a/type"),
        ({"maxLength": -1}, "not valid at #/maxLength"),
        (obj(a={"type": "array", "uniqueItems": True}), "#/properties/a: 'uniqueItems' cannot"),
        ({"not": NULL, "if": NULL}, "'if', 'not' cannot"),
        ({"contains": NULL}, "'contains' cannot"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "'oneOf'.*#/oneOf/1.*use 'anyOf'"),
        ({"oneOf": [obj([], a=NULL), obj([], b=NULL)]}, "'oneOf' cannot"),
        (obj(a={"$ref": "#"}), "#/properties/a: no value is valid"),
        ({"$ref": "#"}, "leads back"),
        ({"$ref": "#/$defs/a"}, "does not exist"),
        ({"$ref": "other.json"}, "into the schema itself"),
        (obj(a={"pattern": "(?=a)"}), "#/properties/a: .*lookaround"),
        ({"minItems": 2, "maxItems": 1}, "no value is valid"),
        ({"enum": [1], "type": "string"}, "no value is valid"),
        ({"pattern": "^abc$", "maxLength": 2}, "no value is valid"),
        ({"enum": ["a" * 40 + "!"], "pattern": "^(a+)+$"}, "no value is valid"),
        ({"enum": ["a" * 40 + "!"], "pattern": "^(?=a)(a+)+$"}, "lookaround"),
        ({"enum": ["a"], "pattern": "("}, "not valid"),
        (nested(150), "limit of 128 levels"),
        ("[" * 100_000, "limit of 128 levels"),
        ({"const": "a" * 3_000_000}, "limit of 2,097,152 characters"),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(40)]}, "too large"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, schema, message):
    with pytest.raises(ValueError, match=message):
        constraints.json_schema(schema, model)


def test_any_pattern_filters_listed_values(compiled):
    constraint = compiled({"enum": ["ab", "ac", "bb"], "pattern": r"^(?!ac)\ba"})
    assert [accepts(constraint, f'"{text}"') for text in ("ab", "ac", "bb")] == [True, False, False]


WORDS = [f"{n * 7919 % 100_003:x} {n}" for n in range(20_000)]
DOUBLING = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
LARGE = {
    "enum": ({"enum": WORDS}, WORDS[-1]),
    "references": (
        obj([], **{f"p{i}": {"$ref": "#/$defs/a"} for i in range(2000)})
        | {"$defs": {"a": {"enum": WORDS[:2000]}}},
        {"p1999": WORDS[7]},
    ),
    "doubling": ({"$defs": DOUBLING | {"60": NULL}, "$ref": "#/$defs/0"}, None),
    "chain": (
        {"$ref": "#/$defs/0"}
        | {"$defs": {i: obj([], a={"$ref": f"#/$defs/{(i + 1) % 4000}"}) for i in range(4000)}},
        {"a": {"a": {}}},
    ),
    "items": ({"items": NULL, "maxItems": 10**5}, [None]),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.thorough
def test_a_huge_schema_compiles_within_the_limit(model, name):
    (schema, example), start = LARGE[name], time.process_time()
    constraint = constraints.json_schema(schema, model)
    assert time.process_time() - start < 10
    assert accepts(constraint, json.dumps(example)) and not accepts(constraint, '"no"')
