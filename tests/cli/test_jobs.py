"""What the lines of a prompts file ask for. No model runs."""

import json

import pytest
from support.tiny_text import write_byte_level_tokenizer, write_model

from specjax._cli import _arguments, _inputs
from specjax._cli._jobs import JobParser

TEMPLATE = (
    "{{ tools[0].name if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "[bot{{ x }}{{ y }}]"
)
HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "boolean"}


@pytest.fixture
def parse(tmp_path):
    """Gives a line's prompt, as text, and its job."""
    write_byte_level_tokenizer(tmp_path, chat_template=TEMPLATE)
    write_model(tmp_path)
    recommended = {"do_sample": True, "temperature": 0.5, "repetition_penalty": 1.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(recommended))

    def parse(line, *flags):
        words = ["generate", "--prompts", "-", "--model", str(tmp_path), *flags]
        encode = _inputs.PromptEncoder(str(tmp_path))
        job = JobParser(_arguments.parser().parse_args(words), encode)(0, 1, json.dumps(line))
        return encode.tokenizer.decode(job.tokens), job

    return parse


def request(url, **body):
    return {"custom_id": "r1", "method": "POST", "url": url, "body": {"model": "m"} | body}


@pytest.mark.parametrize(
    ("line", "flags", "expected"),
    [
        ({"prompt": "hi", "system": "s"}, (), "[system]s[user]hi[bot]"),
        ({"messages": HI}, ("--system", "f"), "[system]f[user]hi[bot]"),
        ({"prompt": "hi", "system": ""}, ("--system", "f"), "[system][user]hi[bot]"),
        ({"messages": [{"role": "system", "content": "m"}]}, ("--system", "f"), "[system]m[bot]"),
        ({"prompt": "hi", "tools": [{"name": "add"}]}, (), "add[user]hi[bot]"),
        ({"prompt": "hi", "tools": [{"name": "add"}], "tool_choice": "none"}, (), "[user]hi[bot]"),
        (
            {"prompt": "hi", "chat_template_kwargs": {"y": 3}},
            ("--chat-template-kwargs", '{"x": 1, "y": 2}'),
            "[user]hi[bot13]",
        ),
        ({"messages": HI, "continue_final_message": True}, (), "[user]hi"),
        ({"messages": HI, "continue_final_message": False}, ("--continue-final-message",), None),
        (request("/v1/chat/completions", messages=HI, n=1, logprobs=False), (), None),
        (request("/v1/completions", prompt="hi"), (), "hi"),
    ],
)
def test_a_line_and_the_flags_make_the_prompt(parse, line, flags, expected):
    assert parse(line, *flags)[0] == (expected or "[user]hi[bot]")


def test_whatever_changes_the_prompt_is_in_the_settings(parse):
    fields = [{}, {"system": "a"}, {"system": "b"}, {"tools": [{"name": "a"}]}, {"raw": True}]
    fields += [{"chat_template_kwargs": {"x": 1}}, {"continue_final_message": True}]
    settings = [json.dumps(parse({"prompt": "hi"} | more)[1].settings) for more in fields]
    assert len(set(settings)) == len(fields)


def test_openais_names_are_understood(parse):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    line = request("/v1/chat/completions", messages=HI, max_tokens=7, response_format=wanted)
    job = parse(line, "--regex", "a")[1]
    assert (job.id, job.settings["max_new_tokens"], job.schema) == ("r1", 7, SCHEMA)
    assert "regex" not in job.settings


@pytest.mark.parametrize(
    ("flags", "own", "expected"),
    [
        ((), {}, (None, None)),
        (("--repetition-penalty", "2"), {}, (None, 2)),
        (("--recommended-sampling",), {}, (0.5, 1.5)),
        (("--recommended-sampling", "--temperature", "0"), {}, (None, 1.5)),
        (("--recommended-sampling",), {"temperature": 2, "repetition_penalty": 1}, (2, None)),
    ],
)
def test_a_line_overrides_the_flags_and_they_the_checkpoint(parse, flags, own, expected):
    settings = parse({"prompt": "hi"} | own, *flags)[1].settings
    assert (settings.get("temperature"), settings.get("repetition_penalty")) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 2}, '"n": 2 is not implemented'),
        ({"logit_bias": {"5": 1}}, '"logit_bias"'),
        ({"tool_choice": "required"}, '"tool_choice"'),
        ({"tools": "add"}, "tools must be a list"),
        ({"system": 5}, '"system": expected a string'),
        ({"system": "s", "raw": True}, "system needs a chat template"),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs must be a dict"),
        ({"continue_final_message": "no"}, "expected true or false"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "differ"),
        ({"max_tokens": -1}, '"max_tokens": expected 0 to'),
        ({"response_format": {"type": "json_schema"}}, '"response_format": expected'),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(parse, fields, message):
    with pytest.raises(ValueError, match=message):
        parse({"prompt": "hi"} | fields)


def test_a_request_to_another_endpoint_is_refused(parse):
    with pytest.raises(ValueError, match=r'"url" must be .* got "/v1/embeddings"'):
        parse(request("/v1/embeddings", input="hi"))
