import json
import types

import pytest

from specjax._checkpoint.files import Checkpoint
from specjax.text import _chat_template
from specjax.text._chat_template import ChatTemplate

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]
# What transformers 5.15 renders.
RENDERED = {
    "{% for m in messages %}\n{{ m.content }}\n  {% endfor %}": "<é>\nb\n",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é>"}',
    "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}": "user",
    "a{% generation %}{{ messages[1].content }}{% endgeneration %}c": "abc",
    "{{ tools is none }} {{ add_generation_prompt }} {{ unset }}.": "True True .",
    "{{ 2 * 3 }} {{ 2 ** 3 }} {{ 'ab' * 2 }} {% set a, b = 1, 2 %}{{ b }}": "6 8 abab 2",
    "{{ strftime_now('%Y') | length }}": "4",
}


@pytest.mark.parametrize(("source", "expected"), RENDERED.items())
def test_renders_as_transformers_does(source, expected):
    assert ChatTemplate(source, {}).render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("\n{% if %}", "error on line 2"),
    ],
)
def test_a_failing_template_raises_with_the_cause(source, message):
    with pytest.raises(ValueError, match=message):
        ChatTemplate(source, {}).render(MESSAGES)


FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='a' * 2**26) %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}"


@pytest.mark.parametrize(
    "source",
    [FOR_EVER, "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}"],
    ids=["loops", "recursion"],
)
def test_a_template_that_never_ends_is_stopped(source, monkeypatch):
    monkeypatch.setattr(_chat_template, "_SECONDS", 0.05)
    with pytest.raises(ValueError, match="still running after"):
        ChatTemplate(source, {}).render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ 'a' * 10**12 }}", "a text of more than"),
        ("{{ 9 ** (9 ** 12) }}", "too large a number"),
        (DOUBLING + "{% endfor %}", "a text of more than"),
        ("{{ " + "(" * 2000, "cannot be compiled"),
    ],
    ids=["product", "power", "doubling", "nesting"],
)
def test_a_template_cannot_fill_the_memory(source, message):
    with pytest.raises(ValueError, match=message):
        ChatTemplate(source, {}).render(MESSAGES)


def render(folder, tools=None, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ChatTemplate.from_checkpoint(Checkpoint(folder)).render(MESSAGES, tools)


def test_a_jinja_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file")
    assert render(tmp_path, chat_template="config") == "file"


def test_of_named_templates_the_default_is_used(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "chat"}]
    assert render(tmp_path, chat_template=named) == "chat"


def test_special_tokens_come_in_every_saved_form(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<p>"}')
    source = "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token }}"
    tokens = dict(bos_token={"content": "<s>"}, eos_token="</s>", unk_token=None)
    assert render(tmp_path, chat_template=source, **tokens) == "<s></s><p>"


@pytest.mark.parametrize("filename", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_the_last_resort(tmp_path, filename):
    (tmp_path / filename).write_text('{"chat_template": "processor"}')
    assert render(tmp_path) == "processor"
    assert render(tmp_path, chat_template="config") == "config"


def test_a_template_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert render(tmp_path) == "a\nb"


TOOLS = [{"type": "function", "function": {"name": "add"}}]
LISTS_TOOLS = "{{ tools[0].function.name }}"


def test_tools_choose_the_template_named_tool_use(tmp_path):
    named = [{"name": "tool_use", "template": LISTS_TOOLS}, {"name": "default", "template": "chat"}]
    assert render(tmp_path, TOOLS, chat_template=named) == "add"
    assert render(tmp_path, [], chat_template=named) == "chat"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(f"file {LISTS_TOOLS}")
    assert render(tmp_path, TOOLS, chat_template="chat") == "file add"


@pytest.mark.parametrize(
    "saved", [7, ["chat"], {"default": 7}, [{"name": "default"}], [{"name": "a", "template": "b"}]]
)
def test_a_template_of_the_wrong_type_is_named(tmp_path, saved):
    with pytest.raises(ValueError, match=r"the chat_template in tokenizer_config\.json"):
        render(tmp_path, chat_template=saved)


TURNS = ChatTemplate(
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think>' if think is not false }}{% endif %}",
    {},
)


def test_variables_reach_the_template():
    assert TURNS.render(MESSAGES[:1]) == "<user><é></><assistant><think>"
    assert TURNS.render(MESSAGES[:1], None, {"think": False}) == "<user><é></><assistant>"


def test_what_the_template_would_ignore_is_reported():
    with pytest.warns(UserWarning, match="does not use thnik"):
        TURNS.render(MESSAGES, None, {"thnik": False})
    with pytest.raises(ValueError, match="does not use tools"):
        TURNS.render(MESSAGES, TOOLS)
    with pytest.warns(UserWarning, match="leaves out the messages' tool_calls"):
        assert TURNS.render([CALL]).startswith("<assistant></>")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}{{ m.content }}|{% endfor %}", "It is|It is "),
        ("{% for m in messages %}{{ m.content | trim }}|{% endfor %}", "It is|It is"),
    ],
)
def test_the_last_message_is_left_open(source, expected):
    chat = [{"role": "user", "content": "It is"}, {"role": "assistant", "content": "It is "}]
    assert ChatTemplate(source, {}).render(chat, continue_final_message=True) == expected


def test_a_message_that_the_template_drops_cannot_be_continued():
    with pytest.raises(ValueError, match="drops that message"):
        ChatTemplate("{{ messages[0].content }}", {}).render(MESSAGES, continue_final_message=True)


def part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "user", "content": [part("a")]}, "<user>a"),
        ({"role": "user", "content": (part("a"), part("b"))}, "<user>a\nb"),
        ({"role": "tool", "content": [part("a")]}, "<tool>a"),
        ({"role": "tool", "content": [1, 2]}, "<tool>[1, 2]"),
        ({"role": "developer", "content": "a"}, "<system>a"),
        ({"role": "assistant", "content": None, "refusal": "no"}, "<assistant>no"),
        ({"role": "assistant", "content": "a", "tool_calls": None}, "<assistant>a"),
        (types.SimpleNamespace(model_dump=lambda: {"role": "user", "content": "a"}), "<user>a"),
    ],
)
def test_messages_come_as_openais_clients_send_them(message, expected):
    assert TURNS.render([message]).partition("</>")[0] == expected


def test_a_part_that_is_not_text_is_refused():
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(ValueError, match=r"only text.*messages\[0\] has the part .*image_url"):
        TURNS.render([{"role": "user", "content": [part("a"), picture]}])


CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}],
}
EACH_CALL = "{% for c in messages[0].tool_calls %}{{ c.function.name }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ '' + messages[0].content }}" + EACH_CALL + "{{ c.function.arguments | tojson }}",
        EACH_CALL + "{{ '' + c.function.arguments }}",
        EACH_CALL.replace("calls", "calls if messages[0].content is none")
        + "{{ '' + c.function.arguments }}",
    ],
    ids=["an object", "JSON text", "null content"],
)
def test_earlier_tool_calls_take_the_form_that_the_template_wants(source):
    before = json.dumps(CALL)
    assert ChatTemplate(source + "{% endfor %}", {}).render([CALL]) == 'add{"a": 1}'
    assert json.dumps(CALL) == before
