import functools
import json

import jsonschema
import numpy as np
import pytest
from support.tiny_text import EOS, VOCABULARY, byte_ids
from support.tool_cases import FAMILIES, TOOLS, WEATHER, write_tokenizer

from specjax import constraints
from specjax._grammar.matcher import Matcher
from specjax.text import ReplyParser, Tokenizer


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: write_tokenizer(tmp_path_factory.mktemp("t"), family))


def allowed_after(grammar):
    matcher = Matcher(grammar, np.int32([0]), np.int32([EOS]), VOCABULARY)
    return lambda tokens: np.unpackbits(matcher.mask(tokens).view(np.uint8), bitorder="little")


def accepts(folder, text, tools=TOOLS, **options):
    allowed = allowed_after(constraints.tool_call(tools, folder, **options))
    tokens = [*Tokenizer(folder).encode(text)[1:], EOS]
    return all(allowed(tokens[:i])[token] for i, token in enumerate(tokens))


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_is_allowed_parses_to_valid_calls(folder_of, name, required):
    folder, random, seen = folder_of(name), np.random.default_rng(0), set()
    tokenizer = Tokenizer(folder)
    allowed = allowed_after(constraints.tool_call(TOOLS, folder, required=required))
    weights = np.ones(288)
    weights[[EOS, *byte_ids(b'"<>\n{}_,]'), *range(258, 263)]] = 60
    for _ in range(12):
        opening = tokenizer._tool_format().opening
        tokens = [] if required else tokenizer.encode(opening)[1:]
        while EOS not in tokens:
            chances = weights * allowed(tokens)
            tokens.append(int(random.choice(len(chances), p=chances / chances.sum())))
            allowed(tokens[:-3])  # A draft tree makes the matcher go back.
        parser = ReplyParser(tokenizer, [], tools=TOOLS)
        for token in tokens:
            parser.push(token)
        assert parser.reply.tool_calls and not parser.reply.content, tokenizer.decode(tokens)
        for call in parser.reply.tool_calls:
            jsonschema.validate(call.arguments, WEATHER if call.name != "get" else {"const": {}})
            seen.add(call.name)
    assert seen == {"get", "get_weather"}


@pytest.mark.parametrize("name", FAMILIES)
def test_it_allows_what_the_template_writes_and_no_more(folder_of, name):
    folder, text = folder_of(name), FAMILIES[name].text
    assert accepts(folder, text)
    assert not accepts(folder, text.replace("3", "0"))
    assert not accepts(folder, text, TOOLS[1:])
    assert not accepts(folder, "Hello")
    assert accepts(folder, text, parallel=False) == (name == "llama")


@pytest.mark.parametrize("name", FAMILIES)
def test_an_optional_call_leaves_the_text_free(folder_of, name):
    check, text = functools.partial(accepts, folder_of(name), required=False), FAMILIES[name].text
    assert check("a < [b] {c}") and check(text)
    assert check(f"So <\n{text}")
    assert not check(text.replace("3", "0"))
    check = functools.partial(check, answer_schema={"properties": {"n": {"type": "integer"}}})
    assert check(text) and check(json.dumps({"n": 1})) and not check("a")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"type": "string"}, "parameters of f: their schema must be that of an object"),
        ({"properties": {"a": {"not": {}}}}, "parameters of f: schema at #/properties/a: 'not'"),
        ({"properties": {"a>": {}}}, "none can be named 'a>'"),
        ({"properties": {"a": {}}, "minProperties": 1}, "their number cannot be bounded"),
    ],
)
def test_what_cannot_be_enforced_is_refused(folder_of, parameters, message):
    with pytest.raises(ValueError, match=message):
        constraints.tool_call([{"name": "f", "parameters": parameters}], folder_of("qwen3.5"))


def test_a_schema_can_be_kept_on_the_host(folder_of):
    grammar = constraints.json_schema({"const": 7}, folder_of("hermes"), on_host=True)
    assert isinstance(grammar, constraints.Grammar)
    assert np.flatnonzero(allowed_after(grammar)([])).tolist() == byte_ids(b"7")
