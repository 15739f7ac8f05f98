import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_text import (
    VOCABULARY,
    byte_ids,
    write_byte_fallback_tokenizer,
    write_byte_level_tokenizer,
)

from specjax._checkpoint import Checkpoint
from specjax.text._stream import TextStream
from specjax.text._tokenizer import Tokenizer


@pytest.fixture(scope="module", params=[write_byte_level_tokenizer, write_byte_fallback_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return Tokenizer(Checkpoint(folder))


def pieces(tokenizer, tokens):
    stream = TextStream(tokenizer)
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
