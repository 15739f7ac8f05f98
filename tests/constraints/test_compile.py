import itertools
import json
import re
import sys

import numpy as np
import pytest
from support import tiny_text

from specjax import constraints
from specjax.constraints import _byte_automaton
from specjax.constraints._vocabulary import read_vocabulary

pytest.importorskip("outlines_core")
jsonschema = pytest.importorskip("jsonschema")

MERGES = [("b", "c"), ("b", "bc"), ("a", "b"), ("ab", "b"), ('"', ":"), ("Ġ", "t"), ("Ã", "©")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A byte-level tokenizer with a few longer tokens."""
    folder = tmp_path_factory.mktemp("model")
    tiny_text.write_byte_level_tokenizer(folder)
    layout = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = layout["model"]["vocab"]
    layout["model"]["merges"] = MERGES
    vocabulary |= {left + right: len(vocabulary) + i for i, (left, right) in enumerate(MERGES)}
    (folder / "tokenizer.json").write_text(json.dumps(layout))
    return folder


def state_after(automaton, tokens):
    state = 0
    for token in tokens:
        state = automaton.table[state, automaton.classes[token]] if state >= 0 else -1
    return state


def accepts(automaton, text):
    tokens = tiny_text.byte_ids(text.encode()) if isinstance(text, str) else text
    state = state_after(automaton, tokens)
    return bool(state >= 0 and automaton.accepting[state])


def random_texts(automaton, pieces, count):
    """Walks that favour no class of token for its size, so that quotes and escapes are common."""
    random = np.random.default_rng(0)
    members = [np.flatnonzero(automaton.classes == c) for c in range(automaton.table.shape[1])]
    for _ in range(count):
        state, text = 0, b""
        while True:
            kinds = np.flatnonzero(automaton.table[state] >= 0)
            if automaton.accepting[state] and random.integers(len(kinds) + 1) == 0:
                break
            kind = kinds[random.integers(len(kinds))]
            state, text = automaton.table[state, kind], text + pieces[random.choice(members[kind])]
        yield text.decode()


@pytest.mark.parametrize(
    "pattern",
    [
        "a|ab",  # A searcher would stop at the first branch.
        "a(bc)?",
        "(ab)+?c{,2}",
        "",
        "^a$|^bb*$",
        r"[^a]\.?é*",
        "(?i)A[B-C]",
        r"(?s:.).\d?",
        r"(?x) [a&~] b  # Rust reads & and ~ in a class as operators",
    ],
)
def test_a_pattern_means_what_it_does_to_python(model, pattern):
    automaton, pieces = constraints.regex(pattern, model), read_vocabulary(model).pieces
    alphabet = [b"a", b"b", b"c", b".", b"\n", b"1", b"ab", b"bbc", "é".encode()]
    for length in range(4):
        for parts in itertools.product(alphabet, repeat=length):
            text = b"".join(parts).decode()
            tokens = [pieces.index(part) for part in parts]
            assert accepts(automaton, tokens) == bool(re.fullmatch(pattern, text)), text


def test_classes_suit_both_readings(model):
    pattern = r"\d\w\s\D\W\S[^\d\s][^\W]"
    automaton = constraints.regex(pattern, model)
    for text in random_texts(automaton, read_vocabulary(model).pieces, 100):
        assert re.fullmatch(pattern, text) and re.fullmatch(pattern, text, re.ASCII)


def test_special_tokens_are_not_text(model):
    automaton = constraints.regex(".*", model)
    assert accepts(automaton, "<s>")
    assert not accepts(automaton, [tiny_text.BOS])


def test_sentence_piece_tokens_are_read_as_bytes(tmp_path):
    tiny_text.write_byte_fallback_tokenizer(tmp_path)
    space, space_a, b, e_acute = range(258, 262)
    automaton = constraints.regex(" abé", tmp_path)
    assert accepts(automaton, [space_a, b, e_acute])
    assert accepts(automaton, [space, *tiny_text.byte_ids("abé".encode())])
    assert not accepts(automaton, [space_a, b, *tiny_text.byte_ids(b"\xc3")])


def test_no_token_leads_where_the_vocabulary_cannot_finish(tmp_path):
    tiny_text.write_byte_level_tokenizer(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"z":', '"yy":'))
    assert state_after(constraints.regex("az|b", tmp_path), tiny_text.byte_ids(b"a")) < 0
    with pytest.raises(ValueError, match="no text that this model's tokens can write"):
        constraints.regex("az", tmp_path)


def jump_forward_pieces(automaton, pieces):
    state, run = 0, []
    while (token := automaton.dictates[state]) >= 0:
        run.append(pieces[token])
        state = automaton.table[state, automaton.classes[token]]
    return run


def test_jump_forward_spells_fixed_text_as_the_tokenizer_does(model):
    pieces = read_vocabulary(model).pieces
    # The longest first token would be "abb". The space is left out, as " t" is one token.
    automaton = constraints.regex('abbc": (true|yes)', model)
    assert jump_forward_pieces(automaton, pieces) == [b"a", b"bbc", b'":']
    assert jump_forward_pieces(constraints.regex("x(yz)?", model), pieces) == [b"x"]


def test_force_leaves_one_spelling(model):
    pieces = read_vocabulary(model).pieces
    automaton = constraints.regex("abbc[a-c]+", model, force=True)
    assert accepts(automaton, [pieces.index(piece) for piece in (b"a", b"bbc", b"a", b"b")])
    assert not accepts(automaton, "abbcab")


def obj(required=None, **properties):
    required = list(properties if required is None else required)
    return {"type": "object", "properties": properties, "required": required}


NULL = {"type": "null"}
SCHEMAS = [
    (obj(a={}, b={"type": ["integer", "null"]}), {"a": [{"k": -1.5}], "b": None}),
    (obj(["c"], a=NULL, b=NULL, c=NULL, d=NULL), {"b": None, "c": None}),
    (obj([], a=NULL, b=NULL, c=NULL), {"a": None, "c": None}),
    (obj(**{'q"\\é\n': {"const": {'k"': [1, 10**30]}}}), {'q"\\é\n': {'k"': [1, 10**30]}}),
    ({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2}, "a"),
    ({"type": "string", "minLength": 2, "maxLength": 3}, 'é"\n'),
    ({"type": "string", "pattern": r'^(a|.\s[^x]\\")$'}, '"\t\\\\"'),
    ({"type": "string", "pattern": "^ab"}, "abc"),
    ({"type": "integer", "exclusiveMinimum": -6, "maximum": 30, "multipleOf": 3}, 27),
    ({"items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}, [True, False, True]),
    ({"type": "array", "maxItems": 0}, []),
    ({"prefixItems": [NULL, {"const": 1}], "items": {"const": 2}, "maxItems": 3}, [None, 1, 2]),
    ({"type": "object", "additionalProperties": {"type": "number"}}, {"a": 1e20, "": 0}),
    ({"$defs": {"a/b": NULL}, "anyOf": [{"$ref": "#/$defs/a~1b"}, {"allOf": [obj()]}]}, {}),
    ({"format": "date"}, "2024-02-29"),
    ({"format": "date-time"}, "2023-12-31T23:59:59.5+01:00"),
    ({"format": "email"}, "a.b@example.org"),
    ({"format": "uri"}, "https://example.org/a?b=%20#c"),
    ({"format": "ipv4"}, "10.0.255.1"),
    ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
]


@pytest.mark.parametrize(("schema", "example"), SCHEMAS)
def test_every_finished_output_validates(model, schema, example):
    automaton = constraints.json_schema(json.dumps(schema), model)
    assert accepts(automaton, json.dumps(example, ensure_ascii=False))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in random_texts(automaton, read_vocabulary(model).pieces, 60):
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "not valid JSON"),
        ({"const": float("nan")}, "not valid JSON"),
        (obj(a={"type": "text"}), "not valid at #/properties/a/type"),
        (obj(a={"type": "number", "minimum": 0}), "#/properties/a: 'minimum' can be enforced only"),
        ({"type": "integer", "multipleOf": 2}, "'multipleOf'"),
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' cannot"),
        ({"not": NULL, "minProperties": 1}, "'minProperties', 'not' cannot"),
        ({"type": "string", "maxlength": 3}, "'maxlength' cannot"),
        ({"oneOf": [NULL, NULL]}, "'oneOf'.*use 'anyOf'"),
        ({"allOf": [NULL, NULL]}, "'allOf'"),
        ({"anyOf": [NULL], "type": "string"}, "'type' cannot be enforced beside 'anyOf'"),
        (obj(["b"], a=NULL), "'required' names 'b'"),
        (obj(a={"$ref": "#"}), "recursive"),
        ({"$ref": "#/$defs/a"}, "does not exist"),
        ({"$ref": "other.json"}, "into the schema itself"),
        ({"enum": [[1]], "items": NULL}, "'items' cannot be enforced beside"),
        ({"pattern": "a", "maxLength": 3}, "'maxLength', 'pattern' cannot be enforced together"),
        (obj(a={"pattern": "(?=a)"}), "#/properties/a: .*lookaround"),
        ({"format": "colour"}, "'format' must be one of"),
        ({"minItems": 2, "maxItems": 1}, "no value is valid"),
        ({"enum": [1], "type": "string"}, "no value is valid"),
        (obj([], **{f"p{i}": NULL for i in range(300)}), "nests too deeply"),
        ({"maxLength": 10**6}, "limit of 16,384 states"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, schema, message):
    with pytest.raises(ValueError, match=message):
        constraints.json_schema(schema, model)


def test_references_that_double_at_every_level_are_refused(model):
    levels = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    with pytest.raises(ValueError, match="limit of 1,048,576 characters"):
        constraints.json_schema({"$defs": levels | {"60": NULL}, "$ref": "#/$defs/0"}, model)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", r"missing \), unterminated subpattern at position 0"),
        (r"(a)\1", "a backreference"),
        (r"a\b", "a word boundary"),
        ("a^b", "an anchor that is not at an end"),
        (r"[^\x00-\U0010ffff]", "matches no text"),
        ("(a{1000}){1000}", "counting to 1,000,000 is past the limit of 16,384 states"),
        ("[ab]*a[ab]{14}", r"it has 32,\d+ states, and the limit is 16,384"),
    ],
)
def test_a_pattern_that_cannot_be_enforced_is_refused(model, pattern, message):
    with pytest.raises(ValueError, match=message):
        constraints.regex(pattern, model)


def test_a_build_that_would_not_end_is_stopped(model, monkeypatch):
    monkeypatch.setattr(_byte_automaton, "_CPU_SECONDS", 1)
    with pytest.raises(ValueError, match=r"took over 1 s.*limit is 16,384 states"):
        constraints.regex("[ab]*a[ab]{40}", model)


def test_a_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "outlines_core", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[constraints\] extra"):
        constraints.regex("a", model)
