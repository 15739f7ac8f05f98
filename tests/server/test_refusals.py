import openai
import pytest
from support.server_clients import CONTEXT, MAX_REQUESTS, connect, receive, send
from support.tool_cases import TOOLS

from specjax._server.app import MAX_BODY_BYTES

pytestmark = pytest.mark.long

CHAT = [{"role": "user", "content": "Hi"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
NOT = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"not": {}}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"reasoning_effort": "low"}, "reasoning_effort", "not implemented"),
        ({"functions": []}, "functions", "not implemented"),
        ({"modalities": ["audio"]}, "modalities", "not implemented"),
        ({"temperature": "hot"}, "temperature", "valid number"),
        ({"top_p": 2}, "top_p", "less than or equal to 1"),
        ({"n": 129}, "n", "less than or equal to 128"),
        ({"n": MAX_REQUESTS + 1}, "n", f"at most {MAX_REQUESTS}"),
        ({"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differs"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "the opposite"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"264": 1}}, "logit_bias", "from 0 to 263"),
        ({"stop": ""}, "stop", "must not be empty"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages", "must be a list of"),
        ({"messages": IMAGE}, "messages", "only text"),
        ({"messages": CHAT * CONTEXT}, "messages", "maximum context length is 512"),
        ({"chat_template_kwargs": {"bos_token": "a" * 2**15}}, "messages", "characters"),
        ({"tools": [{"type": "custom"}]}, "tools", "must be a function"),
        ({"tool_choice": "required"}, "tool_choice", "among the functions"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "expected"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "goes with"),
        ({"response_format": NOT, "stream": True}, "response_format", "'not' cannot be enforced"),
    ],
)
def test_a_bad_chat_gets_a_400_that_names_the_field(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.chat.completions.create(model="tiny", messages=CHAT, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"prompt": "a", "best_of": 2}, "best_of", "unsupported_parameter"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "unsupported_parameter"),
        ({"prompt": None}, "prompt", None),
        ({"prompt": []}, "prompt", None),
        ({"prompt": [1, "a"]}, "prompt", None),
        ({"prompt": [-1]}, "prompt", None),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt", None),
        ({"prompt": [3] * CONTEXT}, "prompt", "context_length_exceeded"),
        ({"prompt": "a" * 2**20}, "prompt", "context_length_exceeded"),
    ],
)
def test_so_does_a_bad_completion(client, fields, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", **fields)
    assert (refusal.value.param, refusal.value.code) == (param, code)


def test_fields_that_ask_for_nothing_are_accepted(client):
    fields = {"best_of": 1, "suffix": "", "user": "me", "stop": None, "top_p": 0}
    extra = {"top_k": -1, "unheard_of": None}
    assert client.completions.create(model="tiny", prompt="a", extra_body=extra, **fields).choices


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/completions", "{", {}, 400),
        ("/v1/completions", "[]", {}, 400),
        ("/v1/completions", "[" * 100_000, {}, 400),
        ("/v1/completions", '{"prompt": "\\ud800"}', {}, 400),
        ("/v1/completions", '{"prompt": "a", "temperature": NaN}', {}, 400),
        ("/v1/completions", " " * (MAX_BODY_BYTES + 1), {}, 413),
        ("/v1/completions", {"prompt": "a"}, {"Content-Type": "text/plain"}, 415),
        ("/v1/completions", {"prompt": "a"}, {"Authorization": "Bearer é"}, 401),
        ("/v1/completions", None, {}, 405),
        ("/v1/embeddings", {}, {}, 404),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_http_gets_an_error_in_json(server, path, body, headers, status):
    got, reply = receive(send(server.port, path, body, **headers))
    assert (got, set(reply["error"])) == (status, {"message", "type", "param", "code"})


def test_half_a_body_times_out(server, monkeypatch):
    monkeypatch.setattr("specjax._server.app._BODY_SECONDS", 0.05)
    connection = send(server.port, "/v1/completions", {"prompt": "a"}, **{"Content-Length": "999"})
    assert receive(connection)[0] == 408


def test_an_error_after_a_stream_has_begun_is_an_event(client):
    # Only the EOS may follow the 1, and it is not allowed yet.
    one = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 1}}}
    extra = {"min_tokens": 5, "response_format": one}
    stream = client.completions.create(model="tiny", prompt="a", stream=True, extra_body=extra)
    with pytest.raises(openai.APIError, match="DEAD_END"):
        list(stream)


def test_the_model_is_listed_and_no_other_is_served(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="this server has tiny"):
        client.completions.create(model="other", prompt="a")


def test_all_but_the_health_check_needs_the_key(server):
    with connect(server.port, "wrong") as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        with pytest.raises(openai.AuthenticationError):
            client.chat.completions.create(model="tiny", messages=CHAT)
    status, reply = receive(send(server.port, "/health", Authorization=""))
    assert (status, reply["status"]) == (200, "ok")
