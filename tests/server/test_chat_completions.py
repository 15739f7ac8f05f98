import json
import runpy
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.server_clients import KEY
from support.tiny_text import EOS, byte_ids
from support.tool_cases import TOOLS, WEATHER

pytestmark = pytest.mark.long

CHAT = [{"role": "user", "content": "Hi"}]
ASK = {"model": "tiny", "messages": CHAT, "temperature": 0, "max_tokens": 300}
NAMED = {"type": "function", "function": {"name": "get_weather"}}
THINK, CALL = "258", "260"
NO_THINKING = {THINK: -100}


def test_the_answer_and_its_logprobs_are_plain_decodings(client, plain, tokenizer):
    fields = ASK | {"max_tokens": None, "max_completion_tokens": 12, "user": "me"}
    response = client.chat.completions.create(logprobs=True, top_logprobs=2, **fields)
    ChatCompletion.model_validate(response.to_dict())
    (choice,), expected = response.choices, plain(tokenizer.encode_chat(CHAT), 12)
    assert choice.message.content == tokenizer.decode(expected.tokens[0])
    entries = choice.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == (
        tokenizer.decode(expected.tokens[0], skip_special_tokens=False)
    )
    np.testing.assert_allclose([e.logprob for e in entries], expected.logprobs[0], atol=1e-4)
    top = [[each.logprob for each in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(top, expected.top_logprobs[0], atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2, "temperature": 1.5, "seed": 3, "max_tokens": 20, "logprobs": True},
        {"tools": TOOLS[1:], "tool_choice": "required", "logit_bias": {"12": 100} | NO_THINKING},
    ],
    ids=["choices", "parallel calls"],
)
def test_the_clients_own_stream_reader_builds_the_whole_response(client, fields):
    whole, state = client.chat.completions.create(**ASK | fields), ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(**ASK | fields | options):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    built = state.current_completion_snapshot

    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        logprobs = choice.logprobs and [entry.logprob for entry in choice.logprobs.content]
        return choice.message.role, choice.message.content or "", calls, logprobs

    assert [*map(summary, built.choices)] == [*map(summary, whole.choices)]
    assert [c.finish_reason for c in built.choices] == [c.finish_reason for c in whole.choices]
    assert built.usage.total_tokens == whole.usage.total_tokens
    assert "tools" not in fields or len(built.choices[0].message.tool_calls) > 1


def test_a_named_tool_is_called_and_its_result_goes_back(client, tokenizer):
    fields = ASK | {"tools": TOOLS, "logit_bias": NO_THINKING}
    (choice,) = client.chat.completions.create(tool_choice=NAMED, **fields).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    chat = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "9 C"}]
    usage = client.chat.completions.create(**fields | {"messages": chat, "max_tokens": 1}).usage
    assert usage.prompt_tokens == len(tokenizer.encode_chat(chat, tools=TOOLS))
    assert usage.prompt_tokens_details.cached_tokens >= len("get_weather;get;[user]Hi")


@pytest.mark.filterwarnings("ignore:the chat template does not use")
def test_the_example_of_a_tool_exchange_runs(server, monkeypatch, capsys):
    """The tiny model calls no tool, so the exchange ends with its first answer."""
    url = f"http://127.0.0.1:{server.port}/v1"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("sys.argv", ["tool_exchange.py", "--url", url, "--api-key", KEY])
    example = Path(__file__).parents[2] / "examples/tool_exchange.py"
    runpy.run_path(str(example), run_name="__main__")
    usage = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert usage["completion_tokens"] > 0


def test_a_call_that_does_not_parse_is_content_unless_its_tool_is_strict(client):
    fields = ASK | {"logit_bias": {CALL: 100}, "max_tokens": 50, "parallel_tool_calls": False}
    (choice,) = client.chat.completions.create(tools=TOOLS, **fields).choices
    assert (choice.message.content, choice.message.tool_calls) == ("<tool_call>" * 50, None)
    strict = [{"type": "function", "function": {"name": "get", "strict": True}}]
    (choice,) = client.chat.completions.create(tools=strict, **fields).choices
    assert [call.function.arguments for call in choice.message.tool_calls] == ["{}"]


def test_the_default_budget_keeps_within_the_limit_on_logprobs(client, monkeypatch):
    monkeypatch.setattr("specjax._server.plan._MAX_LOGPROBS", 30)
    fields = ASK | {"max_tokens": None, "n": 2, "logprobs": True, "top_logprobs": 2}
    response = client.chat.completions.create(**fields, extra_body={"ignore_eos": True})
    assert response.usage.completion_tokens == 10


def test_tool_choice_none_hides_the_tools(client, tokenizer):
    fields = ASK | {"tools": TOOLS, "tool_choice": "none", "max_tokens": 1}
    usage = client.chat.completions.create(**fields).usage
    assert usage.prompt_tokens == len(tokenizer.encode_chat(CHAT))


def test_reasoning_has_fields_of_its_own(client):
    begun = [*CHAT, {"role": "assistant", "content": "<think>"}]
    fields = {"messages": begun, "max_tokens": 3, "logit_bias": {str(byte_ids(b"a")[0]): 100}}
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    message = client.chat.completions.create(**ASK | fields, extra_body=extra).choices[0].message
    assert (message.content, message.reasoning_content, message.reasoning) == ("", "aaa", "aaa")


def test_template_variables_reach_the_template(client, tokenizer):
    extra = {"chat_template_kwargs": {"bos_token": "abc"}}
    usage = client.chat.completions.create(**ASK | {"max_tokens": 1}, extra_body=extra).usage
    assert usage.prompt_tokens == len(tokenizer.encode_chat(CHAT)) + 2


def test_response_formats_are_enforced(client):
    class Verdict(pydantic.BaseModel):
        is_good: bool
        stars: int = pydantic.Field(ge=1, le=5)

    fields = ASK | {"logit_bias": NO_THINKING}
    message = client.chat.completions.parse(response_format=Verdict, **fields).choices[0].message
    assert 1 <= message.parsed.stars <= 5
    fields["logit_bias"] = NO_THINKING | {str(token): 100 for token in [EOS, *byte_ids(b"}")]}
    response = client.chat.completions.create(response_format={"type": "json_object"}, **fields)
    assert json.loads(response.choices[0].message.content) == {}
