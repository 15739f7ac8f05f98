import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny_text import (
    BOS,
    EOS,
    VOCABULARY,
    byte_ids,
    write_byte_fallback_tokenizer,
    write_byte_level_tokenizer,
    write_word_tokenizer,
)

from specjax._checkpoint.files import Checkpoint
from specjax.text._answer import Answer
from specjax.text._stream import TextStream
from specjax.text._tokenizer import Tokenizer


@pytest.fixture(scope="module", params=[write_byte_level_tokenizer, write_byte_fallback_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return Tokenizer(Checkpoint(folder))


def pieces(tokenizer, tokens, *options):
    stream = TextStream(tokenizer, *options)
    return [*map(stream.push, tokens), stream.flush()]


def test_a_character_appears_as_soon_as_it_is_whole(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    tokens = byte_ids("a€b".encode() + b"\xf0\x9f")
    expected = ["a", "", "", "€", "b", "", "", "\ufffd"]
    assert pieces(Tokenizer(Checkpoint(tmp_path)), tokens) == expected


def test_only_the_first_word_loses_its_space(tmp_path):
    write_byte_fallback_tokenizer(tmp_path)
    word, special = 259, 0
    assert pieces(Tokenizer(Checkpoint(tmp_path)), [word, special, word]) == ["a", "", " a", ""]


whole_characters = st.sampled_from("a é€😀\ufffd").map(lambda text: byte_ids(text.encode()))
any_token = st.integers(0, VOCABULARY - 1) | st.sampled_from([0, 1, *range(258, VOCABULARY)])


@settings(deadline=None, max_examples=300)
@given(groups=st.lists(whole_characters | any_token.map(lambda token: [token]), max_size=12))
def test_pieces_join_to_the_whole_text(tokenizer, groups):
    tokens = [token for group in groups for token in group]
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)
    kept = tokenizer.decode(tokens, skip_special_tokens=False)
    assert "".join(pieces(tokenizer, tokens, (), False)) == kept


DECODERS = {
    "Metaspace": (["▁te", "a", "▁is"], dict(replacement="▁", prepend_scheme="always", split=True)),
    "WordPiece": (["te", "##a", "is"], dict(prefix="##", cleanup=True)),
    "BPEDecoder": (["te", "a</w>", "is</w>"], dict(suffix="</w>")),
}


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("cut", "expected"), [(0, "tea is"), (1, "a is"), (2, " is")])
def test_the_text_is_what_follows_the_prompt(tmp_path, kind, cut, expected):
    words, options = DECODERS[kind]
    write_word_tokenizer(tmp_path, words, {"type": kind} | options)
    tokens = [2, 3, 4]
    assert "".join(pieces(Tokenizer(tmp_path), tokens[cut:], [BOS, *tokens[:cut], EOS])) == expected


@pytest.mark.parametrize("prompt", [[259], [259, *byte_ids("€".encode())], byte_ids(b"\n")])
def test_a_sentencepiece_answer_keeps_its_first_space(tmp_path, prompt):
    write_byte_fallback_tokenizer(tmp_path)
    assert pieces(Tokenizer(tmp_path), [259], prompt) == [" a", ""]


def test_a_bad_byte_does_not_reach_back_into_the_prompt(tokenizer):
    prompt = [259, *byte_ids("€".encode())]
    assert "".join(pieces(tokenizer, byte_ids(b"\xff"), prompt)) == "\ufffd"


A, B = byte_ids(b"ab")


@pytest.mark.parametrize(
    ("stop", "tokens", "skip", "text", "taken"),
    [
        ("<s>", [A, BOS, B], True, "a", 2),
        ("a<s>b", [B, A, BOS, B, A], True, "b", 4),
        ("<s>b", [A, BOS, A, BOS], True, "aa", 4),
        ("<s>", byte_ids(b"a<s>b"), True, "a", 4),
        ("ab", [B, A, BOS, B, A], True, "b", 4),
        ("ab", [B, A, BOS, B], False, "ba<s>b", 4),
        ("s>", [A, BOS, B], False, "a<", 2),
    ],
)
def test_a_stop_string_may_have_special_tokens(tokenizer, stop, tokens, skip, text, taken):
    answer = Answer(tokenizer, [stop], skip_special_tokens=skip)
    assert "".join(map(answer.push, tokens)) + answer.flush() == text
    assert len(answer.tokens) == taken


@pytest.mark.parametrize("eos", [EOS, B])
@pytest.mark.parametrize("skip", [False, True])
def test_an_eos_adds_no_text_and_releases_what_was_held(tokenizer, eos, skip):
    answer = Answer(tokenizer, ["aX"], (), [eos], skip)
    assert "".join(map(answer.push, [A, eos, A])) + answer.flush() == "a"
    assert (answer.tokens, answer.at_eos) == ([A, eos], True)


def test_the_first_stop_string_to_be_completed_wins(tokenizer):
    answer = Answer(tokenizer, ["abcd", "c", "bc"])
    assert "".join(map(answer.push, byte_ids(b"xabcd"))) + answer.flush() == "xa"
    assert answer.tokens == byte_ids(b"xabc")


@settings(deadline=None, max_examples=200)
@given(
    groups=st.lists(
        st.sampled_from([*(byte_ids(c.encode()) for c in "ab€"), [0], [259], [260], [228]]),
        max_size=10,
    ),
    stops=st.lists(st.text("ab €", min_size=1, max_size=3), max_size=3),
)
def test_only_what_may_become_a_stop_string_is_held_back(tokenizer, groups, stops):
    tokens = [token for group in groups for token in group]
    answer, shown = Answer(tokenizer, stops), ""
    for count, token in enumerate(tokens, start=1):
        shown += answer.push(token)
        whole = tokenizer.decode(tokens[:count])
        starts = [whole.index(stop) for stop in stops if stop in whole]
        assert answer.stopped == bool(starts)
        if starts:
            assert shown + answer.flush() == whole[: min(starts)]
            return
        emitted = "".join(pieces(tokenizer, tokens[:count])[:-1])
        held = [n for stop in stops for n in range(len(stop)) if emitted.endswith(stop[:n])]
        assert shown == emitted[: len(emitted) - max(held, default=0)]
    assert shown + answer.flush() == tokenizer.decode(tokens)
