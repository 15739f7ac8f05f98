import jax.numpy as jnp
import numpy as np
import pytest
from support import tool_cases
from support.interrupts import finish_despite, lines_run, press_ctrl_c
from support.tiny_text import (
    VOCABULARY,
    byte_ids,
    write_byte_fallback_tokenizer,
    write_byte_level_tokenizer,
    write_model,
)

from specjax import PrefixCache, Sampling, Status, drafters, models, rules, testing, text
from specjax.text import _answer, _stream
from specjax.text._reply import join

BUDGET = 20
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_byte_level_tokenizer(folder)
    write_model(folder)
    return models.from_pretrained(folder), text.Tokenizer(folder)


@pytest.fixture
def stream(loaded):
    """A batch of two. One can write only "a", so that long drafts are accepted; one only "b"."""
    target, tokenizer = loaded
    bias = np.full((2, VOCABULARY), -np.inf)
    bias[[0, 1], byte_ids(b"ab")] = 0
    options = dict(max_new_tokens=BUDGET, sampling=Sampling(logit_bias=bias), adaptive=False)

    def stream(function=text.stream, **more):
        prompts = ["a" * 20, CHAT]
        drafter = drafters.Lookup(nodes=6)
        return function(target, drafter, tokenizer, prompts, logprobs=1, **options | more)

    return stream


@pytest.mark.parametrize("prompt", ["[user]hi[bot]", CHAT])
def test_one_prompt_streams_the_text_of_its_tokens(loaded, prompt):
    target, tokenizer = loaded
    whole = text.generate(target, None, tokenizer, CHAT, max_new_tokens=BUDGET)
    assert whole.result().lengths.tolist() == [BUDGET]
    assert whole.text == tokenizer.decode(whole.result().tokens.tolist()[0])
    pieces = list(text.stream(target, None, tokenizer, prompt, max_new_tokens=BUDGET))
    assert len(pieces) > 1 and all(pieces) and "".join(pieces) == whole.text


@pytest.mark.long
@pytest.mark.thorough
def test_a_stream_that_is_broken_off_leaves_its_text_in_the_prefix_cache(loaded):
    (target, tokenizer), cache = loaded, PrefixCache()
    whole = text.generate(target, None, tokenizer, CHAT, max_new_tokens=BUDGET).text
    left = text.stream(target, None, tokenizer, CHAT, max_new_tokens=BUDGET, prefix_cache=cache)
    first = next(left)
    again = text.generate(target, None, tokenizer, CHAT, max_new_tokens=BUDGET, prefix_cache=cache)
    assert again.result().cached_tokens.tolist() == [len(tokenizer.encode_chat(CHAT)) - 1]
    assert again.text == whole == first + "".join(left)


@pytest.mark.parametrize(
    "budget",
    [BUDGET, pytest.param(5, marks=pytest.mark.thorough)],
    ids=["running", "out of budget"],
)
def test_what_a_round_emitted_past_a_stop_string_is_trimmed(stream, budget):
    generation = stream(text.generate, stop="aaa", max_new_tokens=[budget, BUDGET])
    result = generation.result()
    assert generation.text == ["", "b" * BUDGET]
    assert result.status.tolist() == [Status.STOP, Status.LENGTH]
    assert result.tokens.tolist()[0] == byte_ids(b"aaa") + [-1] * (BUDGET - 3)
    assert np.flatnonzero(result.logprobs[0]).tolist() == [0, 1, 2]
    assert (result.rounds[0], result.accepted[0]) == (1, 2)


def test_a_stream_goes_on_after_ctrl_c(stream, ctrl_c):
    whole, random = list(stream(stop="aaaaaaX")), np.random.default_rng(0)
    lines = lines_run(stream(stop="aaaaaaX"), [_answer.__file__, _stream.__file__])
    for _ in range(5):
        pieces, interrupts = finish_despite(press_ctrl_c, stream(stop="aaaaaaX"), lines, random)
        assert interrupts and pieces == whole


def test_held_text_is_flushed_when_its_own_request_ends(stream):
    generation = stream(stop=["aaaX", "bX"], max_new_tokens=[2, BUDGET])
    assert next(generation)[0] == "aa"
    assert generation.result().status.tolist() == [Status.LENGTH, Status.RUNNING]
    assert {piece[0] for piece in generation} == {""}
    assert generation.text == ["aa", "b" * BUDGET]


def test_each_request_may_have_its_own_stop_strings(stream):
    assert stream(text.generate, stop=[["b"], ["bbb"]]).result().lengths.tolist() == [BUDGET, 3]


def test_eos_wins_over_a_stop_string_on_the_same_token(stream):
    generation = stream(stop=["a", "b"], eos_token_ids=byte_ids(b"a"))
    assert list(generation) == []
    assert generation.result().status.tolist() == [Status.EOS, Status.STOP]


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([], {}, ValueError, "must not be an empty list"),
        ([[5, 6]], {}, TypeError, "a prompt must be a string or"),
        (CHAT[0], {}, TypeError, "a prompt must be a string or"),
        ([{"role": "user", "text": "hi"}], {}, TypeError, "a prompt must be a string or"),
        ("hi", {"stop": ["a", ""]}, ValueError, "must not be empty"),
        ("hi", {"stop": "\ufffd"}, ValueError, "valid UTF-8"),
        ("hi", {"tools": [{"name": "f"}]}, ValueError, "tools needs a list of messages"),
        ("hi", {"stop": [["a"], ["b"]]}, ValueError, "each of 1 prompts, got 2"),
        ("hi", {"stop": [[5]]}, TypeError, "stop must be a string or"),
        ("hi", {"bitmask": np.ones((1, 9), np.int32)}, ValueError, "covers one round"),
        ("hi", {"sampling": Sampling(temperature=1)}, ValueError, "needs a key"),
    ],
)
def test_bad_input_raises_before_iterating(loaded, prompts, options, error, message):
    target, tokenizer = loaded
    with pytest.raises(error, match=message):
        text.stream(target, None, tokenizer, prompts, max_new_tokens=BUDGET, **options)


WORD, LETTER, END = 259, 260, 262  # "▁a", "b", and a token that only the template ends a turn with


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Whatever the prompt, the model writes " ab<end>" again and again. It has no EOS."""
    folder = tmp_path_factory.mktemp("tokenizer")
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}{{ more }}"
    write_byte_fallback_tokenizer(
        folder, chat_template=template, additional_special_tokens=["<end>"]
    )
    table = np.zeros((VOCABULARY, VOCABULARY), np.float32)
    table[:, WORD] = 1
    table[[WORD, LETTER], [LETTER, END]] = 2
    target, tokenizer = testing.BigramTarget(jnp.asarray(table)), text.Tokenizer(folder)
    return lambda prompts, **more: text.generate(
        target, None, tokenizer, prompts, max_new_tokens=5, **more
    )


def test_a_chat_ends_with_its_turn_whatever_shares_its_batch(scripted):
    chats, mixed = scripted([CHAT, CHAT]), scripted([CHAT, "é"])
    assert (chats.text, mixed.text) == ([" ab", " ab"], [" ab", " ab ab"])
    assert chats.result().status.tolist() == [Status.EOS, Status.EOS]
    assert mixed.result().status.tolist() == [Status.EOS, Status.LENGTH]
    assert mixed.result().lengths.tolist() == [3, 5]


def test_given_eos_ids_replace_the_end_of_turn(scripted):
    assert scripted([CHAT, CHAT], eos_token_ids=[]).text == [" ab ab"] * 2
    assert scripted([CHAT, CHAT], eos_token_ids=[LETTER]).text == [" a"] * 2


def test_special_tokens_can_stop_an_answer_or_stay_in_it(scripted):
    stopped = scripted(["é", "é"], stop=[["<end>"], [" a"]])
    assert (stopped.text, stopped.result().status.tolist()) == ([" ab", ""], [Status.STOP] * 2)
    assert scripted([CHAT, "é"], skip_special_tokens=False).text == [" ab", " ab<end> ab"]


@pytest.mark.parametrize(
    "options", [{"continue_final_message": True}, {"chat_template_kwargs": {"more": "b"}}]
)
def test_template_options_reach_the_prompt(scripted, options):
    """After "b" the model ends its turn at once."""
    assert scripted([[{"role": "assistant", "content": "b"}]] * 2, **options).text == ["", ""]


def test_a_reply_is_split_whole_and_as_it_streams(loaded, tmp_path):
    tokenizer = text.Tokenizer(tool_cases.write_tokenizer(tmp_path, "mistral"))
    answer = tokenizer.encode("[THINK]a[/THINK]b[TOOL_CALLS]get[ARGS]{}[TOOL_CALLS]get")[1:]
    prompts, rule = [CHAT, "bare"], rules.TeacherForcing([answer] * 2)
    options = {"tools": tool_cases.TOOLS, "rule": rule, "max_new_tokens": len(answer)}
    streamed = text.stream(loaded[0], None, tokenizer, prompts, **options)
    assert streamed.reply == [text.Reply(), text.Reply()]
    pieces = list(streamed.replies())
    expected = [
        text.Reply("a", "b[TOOL_CALLS]get", tool_cases.CALLS[1:]),
        text.Reply("", "abget{}get"),
    ]
    assert [*map(join, zip(*pieces, strict=True))] == streamed.reply == expected
    assert pieces[0] == [text.Reply("a"), text.Reply("", "a")]
    assert streamed.text == ["abget{}get"] * 2
