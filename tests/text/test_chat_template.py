import json

import pytest

from specjax._checkpoint.files import Checkpoint
from specjax.text._chat_template import ChatTemplate

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]
# What transformers 5.15 renders.
RENDERED = {
    "{% for m in messages %}\n{{ m.content }}\n  {% endfor %}": "<é>\nb\n",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é>"}',
    "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}": "user",
    "a{% generation %}{{ messages[1].content }}{% endgeneration %}c": "abc",
    "{{ tools is none }} {{ add_generation_prompt }} {{ unset }}.": "True True .",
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


def render(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ChatTemplate.from_checkpoint(Checkpoint(folder)).render(MESSAGES)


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
