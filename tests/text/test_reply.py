import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny_text
from support.tool_cases import CALLS, FAMILIES, TOOLS, write_tokenizer

from specjax.text import Reply, ReplyParser, Tokenizer, ToolCall
from specjax.text._reply import join
from specjax.text._splitter import Splitter

GET = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    return functools.cache(lambda f: Tokenizer(write_tokenizer(tmp_path_factory.mktemp("t"), f)))


def pieces_of(tokenizer, text, prompt="", tools=TOOLS, **options):
    parser = ReplyParser(tokenizer, tokenizer.encode(prompt), tools=tools, **options)
    pieces = [*map(parser.push, tokenizer.encode(text)[1:]), parser.flush()]
    assert join(pieces) == parser.reply
    return pieces


def parse(*arguments, **options):
    return join(pieces_of(*arguments, **options))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_answer_is_split(tokenizer_of, name):
    tokenizer, family = tokenizer_of(name), FAMILIES[name]
    opening, closing = family.tokens[:2]
    content = "" if name == "llama" else "Let me look."
    text = f"{opening}\nHm.\n\nYes.\n{closing}\n\n{content}\n\n{family.text}</s>ignored"
    assert parse(tokenizer, text) == Reply("Hm.\n\nYes.", content, family.calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_short_comes_back_as_text(tokenizer_of, name):
    text = FAMILIES[name].text
    text = text[: text.index("true")]
    assert parse(tokenizer_of(name), text) == Reply(content=text)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "other", "arguments": {}}',
        '{"name": ["get"], "arguments": {}}',
        '{"name": "get", "arguments": [1]}',
        '{"name": "get", "arguments": {"a": NaN}}',
        "{'name': 'get'}",
        "[" * 2000,
    ],
)
def test_a_bad_call_comes_back_as_text_and_spoils_no_other(tokenizer_of, body):
    bad = f"a <tool_call>{body}</tool_call>"
    assert parse(tokenizer_of("hermes"), f"{bad}\n{GET}") == Reply("", bad, CALLS[1:])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": "</tool_call>"}', {"a": "</tool_call>"}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        ('{"a": 1e999, "b": "\\ud800"}', {"a": 1.7976931348623157e308, "b": "\ud800"}),
    ],
)
def test_awkward_arguments_are_read_and_written_as_json(tokenizer_of, arguments, expected):
    text = f'<tool_call>{{"name": "get", "arguments": {arguments}}}</tool_call>'
    reply = parse(tokenizer_of("hermes"), text)
    assert reply == Reply(tool_calls=(ToolCall("get", expected),))
    assert json.loads(reply.message["tool_calls"][0]["function"]["arguments"].encode()) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("city", "true", "true"),
        ("city", '"a"\n\nb', '"a"\n\nb'),
        ("days", "three", "three"),
        ("unit", "1", "1"),
        ("zip", "12", "12"),
        ("zip", "None", None),
        ("unknown", "True", True),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(tokenizer_of, name, text, expected):
    parameter = f"<parameter={name}>\n{text}\n</parameter>"
    call = f"<tool_call>\n<function=get_weather>\n{parameter}\n</function>\n</tool_call>"
    assert parse(tokenizer_of("qwen3.5"), call).tool_calls[0].arguments == {name: expected}


@pytest.mark.parametrize("text", ['{"name": "get"}', 'As in {"name": "get", "parameters": {}}'])
def test_llamas_other_json_is_content(tokenizer_of, text):
    assert parse(tokenizer_of("llama"), text) == Reply(content=text)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("<think>\n", "a\n</think>\n\n  b", Reply("a", "  b")),
        ("<think>\n", f"a {GET}", Reply(f"a {GET}")),
        ("<think> is a tag</s>", "a</think>b", Reply("", "a</think>b")),
        ("<think></think>", " a <think>b ", Reply("", " a <think>b ")),
        ("", "<thi", Reply("", "<thi")),
    ],
)
def test_reasoning_comes_first_and_the_prompt_may_open_it(tokenizer_of, prompt, text, expected):
    assert parse(tokenizer_of("hermes"), text, prompt) == expected


def test_without_tools_or_when_raw_less_is_split(tokenizer_of):
    tokenizer, text = tokenizer_of("hermes"), f"<think>a</think>{GET}"
    assert parse(tokenizer, text, tools=None) == Reply("a", GET)
    assert parse(tokenizer, text, tools=None, raw=True) == Reply("", text)


def test_a_stop_string_ends_the_reply_and_may_replace_the_closing_tag(tokenizer_of):
    reply = parse(tokenizer_of("hermes"), GET + GET, stop="</tool_call>")
    assert reply == Reply(tool_calls=CALLS[1:])


def test_text_and_calls_come_out_as_soon_as_they_are_known(tokenizer_of):
    pieces = pieces_of(tokenizer_of("hermes"), f"<think>a</think>b c{GET}d")
    assert pieces[:6] == [Reply(), Reply("a"), Reply(), Reply("", "b"), Reply(), Reply("", " c")]
    assert pieces[-3:] == [Reply(tool_calls=CALLS[1:]), Reply("", "d"), Reply()]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data())
def test_the_parts_do_not_depend_on_how_the_text_is_cut(tokenizer_of, name, data):
    family, form = FAMILIES[name], tokenizer_of(name)._tool_format()
    words = [*family.tokens, family.text, family.text[:30], "\n", " ", "a", "<", "[", "{"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    opened = data.draw(st.booleans())

    def split(pieces):
        splitter = Splitter(family.tokens[:2], opened, form, {"get": {}, "get_weather": {}})
        return join([*map(splitter.push, pieces), splitter.push("", last=True)])

    assert split([text]) == split(text)


def test_a_replys_message_goes_back_into_a_template_that_reads_only_content(tokenizer_of):
    tokenizer, message = tokenizer_of("hermes"), Reply("Hm.", "So:", CALLS).message
    assert message["reasoning_content"] == "Hm."
    assert [len(call["id"]) for call in message["tool_calls"]] == [9, 9]
    text = tokenizer.decode(tokenizer.encode_chat([message]))
    assert text == f"[assistant]So:\n{FAMILIES['hermes'].text}[bot]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS * 2}, "two functions named get_weather"),
        ({"tools": [{"type": "custom", "custom": {}}]}, r"tools\[0\] must be a function"),
        ({"tools": TOOLS, "raw": True}, "tools need a chat"),
        ({"tools": TOOLS}, "no chat template with tool calls in a format that specjax reads"),
    ],
)
def test_tools_that_cannot_be_parsed_are_refused(tmp_path, options, message):
    tiny_text.write_byte_level_tokenizer(tmp_path)
    with pytest.raises(ValueError, match=message):
        ReplyParser(Tokenizer(tmp_path), [], **options)


def test_a_tokens_bytes_may_be_part_of_a_character(tokenizer_of):
    tokenizer = tokenizer_of("mistral")
    tokens = tokenizer.encode("é[ARGS]")
    assert [*map(tokenizer.token_bytes, tokens)] == [b"<s>", b"\xc3", b"\xa9", b"[ARGS]"]
