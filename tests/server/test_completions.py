import jax
import numpy as np
import pytest
from openai.types import Completion
from support.server_clients import CONTEXT
from support.tiny_text import EOS, byte_ids

pytestmark = pytest.mark.long

LETTERS = {str(token): 50 for token in byte_ids(b"abcdefgh")}
GREEDY = {"model": "tiny", "temperature": 0}


def tokens_of(result):
    return np.asarray(result.tokens)[0, : result.lengths[0]].tolist()


def test_the_text_is_plain_decodings(client, plain, tokenizer):
    response = client.completions.create(prompt="Hello", **GREEDY)
    Completion.model_validate(response.to_dict())
    (choice,), usage = response.choices, response.usage
    assert choice.text == tokenizer.decode(tokens_of(plain(tokenizer.encode("Hello"), 16)))
    assert (choice.finish_reason, choice.logprobs, response.model) == ("length", None, "tiny")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (6, 16, 22)


def test_every_sampling_field_reaches_the_library(client, plain, tokenizer):
    standard = {"temperature": 2, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -0.5}
    extra, bias = {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2}, np.zeros(264)
    bias[[70, 80]] = 12, -100
    fields = {"logit_bias": {"70": 12, "80": -100}, "extra_body": extra, "seed": 7, **standard}
    response = client.completions.create(model="tiny", prompt=[5, 6], max_tokens=60, **fields)
    expected = plain([5, 6], 60, jax.random.key(7), logit_bias=bias, **standard, **extra)
    assert response.choices[0].text == tokenizer.decode(tokens_of(expected))


def test_choices_differ_and_a_seed_repeats_them(client):
    def texts(**fields):
        response = client.completions.create(model="tiny", temperature=2, n=2, **fields)
        assert [choice.index for choice in response.choices] == [*range(len(response.choices))]
        return [choice.text for choice in response.choices]

    both = texts(prompt=["a", "b"], seed=-5)
    assert len(set(both)) == 4
    assert both[2:] == texts(prompt="b", seed=-5) != texts(prompt="b")


def test_a_stream_joins_to_the_whole_response(client):
    fields = {"model": "tiny", "prompt": "é", "seed": 1, "n": 2, "logprobs": 1, "echo": True}
    whole = client.completions.create(**fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**fields, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for name, values in choice.logprobs:
            assert [x for part in parts for x in getattr(part.logprobs, name)] == values


def test_a_stop_string_ends_the_text_and_its_tokens(client):
    fields = {"prompt": "x", "logit_bias": LETTERS, "max_tokens": 200, "logprobs": 0, **GREEDY}
    text = client.completions.create(**fields).choices[0].text
    response = client.completions.create(stop=["zz", text[5:8]], **fields)
    (choice,), end = response.choices, text.index(text[5:8])
    assert (choice.text, choice.finish_reason) == (text[:end], "stop")
    assert response.usage.completion_tokens == len(choice.logprobs.tokens) == end + 3


@pytest.mark.parametrize(
    ("extra", "count", "reason"),
    [({}, 1, "stop"), ({"min_tokens": 4}, 5, "stop"), ({"ignore_eos": True}, 16, "length")],
)
def test_the_eos_ends_it_unless_told_otherwise(client, extra, count, reason):
    fields = {"prompt": "x", "logit_bias": {str(EOS): 100}, "extra_body": extra, **GREEDY}
    response = client.completions.create(**fields)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (count, reason)


def test_logprobs_are_the_librarys_for_new_and_for_echoed_tokens(client, plain, tokenizer):
    expected = plain([5, 6], 8)
    new = client.completions.create(prompt=[5, 6], max_tokens=8, logprobs=2, **GREEDY)
    text = [5, 6, *tokens_of(expected)]
    echoed = client.completions.create(prompt=text, max_tokens=0, logprobs=2, echo=True, **GREEDY)
    assert echoed.choices[0].text == tokenizer.decode(text, skip_special_tokens=False)
    new, echoed = new.choices[0].logprobs, echoed.choices[0].logprobs
    assert (echoed.token_logprobs[0], echoed.top_logprobs[0], new.tokens) == (
        None,
        None,
        echoed.tokens[2:],
    )
    for given in new, echoed:
        np.testing.assert_allclose(given.token_logprobs[-8:], expected.logprobs[0], atol=1e-4)
        top = [list(top.values()) for top in given.top_logprobs[-8:]]
        np.testing.assert_allclose(top, expected.top_logprobs[0], atol=1e-4)


def test_offsets_count_characters_from_the_prompts_start(client):
    fields = {"prompt": "aéb", "max_tokens": 2, "logprobs": 0, "logit_bias": LETTERS, **GREEDY}
    logprobs = client.completions.create(echo=True, **fields).choices[0].logprobs
    assert logprobs.tokens[:5] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert logprobs.text_offset == [0, 0, 1, 1, 2, 3, 4]
    assert client.completions.create(**fields).choices[0].logprobs.text_offset == [3, 4]


def test_a_repeated_prompt_is_cached_and_gets_the_same_text(client):
    first, second = (client.completions.create(prompt=[9] * 100, **GREEDY) for _ in range(2))
    assert first.choices[0].text == second.choices[0].text
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 96 <= second.usage.prompt_tokens_details.cached_tokens < 100


def test_an_answer_ends_where_the_context_does(client):
    response = client.completions.create(prompt=[7] * (CONTEXT - 3), max_tokens=99, **GREEDY)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (3, "length")
