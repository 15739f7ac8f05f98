import itertools
import json
import re
import sys

import pytest
from support import tiny_text
from support.constraint_walks import PIECES, Walk, accepts, random_texts, write_tokenizer

from specjax import constraints
from specjax.constraints._vocabulary import read_vocabulary
from specjax.text import Tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    "pattern",
    [
        "a|ab",  # A searcher would stop at the first branch.
        "a(bc)?",
        "(ab)+?c{,2}",
        "",
        "^a$|^bb*$",
        r"[^a]\.?é*",
        "(?i)A[B-C]",
        r"(?s:.).\d?",
        r"(?x) [a&~] b  # Rust reads & and ~ in a class as operators",
    ],
)
def test_a_pattern_means_what_it_does_to_python(model, pattern):
    automaton, pieces = constraints.regex(pattern, model), read_vocabulary(model).pieces
    alphabet = [b"a", b"b", b"c", b".", b"\n", b"1", b"ab", b"bbc", "é".encode()]
    for length in range(4):
        for parts in itertools.product(alphabet, repeat=length):
            text = b"".join(parts).decode()
            tokens = [pieces.index(part) for part in parts]
            assert accepts(automaton, tokens) == bool(re.fullmatch(pattern, text)), text


def test_classes_suit_both_readings(model):
    pattern = r"\d\w\s\D\W\S[^\d\s][^\W]"
    automaton = constraints.regex(pattern, model)
    for text in random_texts(automaton, 100):
        assert re.fullmatch(pattern, text) and re.fullmatch(pattern, text, re.ASCII)


def test_tokens_are_read_as_their_bytes(model):
    assert read_vocabulary(model).pieces == PIECES


def test_special_tokens_are_not_text(model):
    automaton = constraints.regex(".*", model)
    assert accepts(automaton, "<s>")
    assert not accepts(automaton, [tiny_text.BOS])


def test_sentence_piece_tokens_are_read_as_bytes(tmp_path):
    tiny_text.write_byte_fallback_tokenizer(tmp_path)
    space, space_a, b, e_acute = range(258, 262)
    automaton = constraints.regex(" abé", tmp_path)
    assert accepts(automaton, [space_a, b, e_acute])
    assert accepts(automaton, [space, *tiny_text.byte_ids("abé".encode())])
    assert not accepts(automaton, [space_a, b, *tiny_text.byte_ids(b"\xc3")])


def write_words(folder, pieces, decoder):
    vocabulary = {piece: token for token, piece in enumerate(["?", "!", *pieces])}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    layout = {"version": "1.0", "model": words, "decoder": decoder}
    (folder / "tokenizer.json").write_text(json.dumps(layout))
    return folder


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


@pytest.mark.parametrize(
    ("pieces", "decoder"),
    [
        (["▁te", "a", "▁is", "."], METASPACE),
        (["te", "##a", "is", "."], {"type": "WordPiece", "prefix": "##", "cleanup": True}),
        ([" te", "a", " is", "."], {"type": "Fuse"}),
        (["te", "a", "is", "."], None),
    ],
)
def test_a_pattern_sees_the_text_that_follows_the_prompt(tmp_path, pieces, decoder):
    pattern, tokenizer = r" te ?a is| is ?\.", Tokenizer(write_words(tmp_path, pieces, decoder))
    automaton, matches = constraints.regex(pattern, tmp_path), 0
    for tokens in (t for n in (2, 3) for t in itertools.product(range(2, 6), repeat=n)):
        answer = tokenizer.decode([2, *tokens]).removeprefix(tokenizer.decode([2]))
        matches += accepts(automaton, tokens)
        assert accepts(automaton, tokens) == bool(re.fullmatch(pattern, answer)), answer
    assert matches == 2


def test_tokens_whose_text_depends_on_the_one_before_are_refused(tmp_path):
    write_words(tmp_path, ["a</w>"], {"type": "BPEDecoder", "suffix": "</w>"})
    with pytest.raises(ValueError, match="is BPEDecoder"):
        constraints.regex("a", tmp_path)


def test_no_token_leads_where_the_vocabulary_cannot_finish(tmp_path):
    tiny_text.write_byte_level_tokenizer(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"z":', '"yy":'))
    allowed = Walk(constraints.regex("az|b", tmp_path)).allowed
    assert allowed[tiny_text.byte_ids(b"ab")].tolist() == [False, True]
    with pytest.raises(ValueError, match="no text that this model's tokens can write"):
        constraints.regex("az", tmp_path)


def jump_forward_pieces(automaton, pieces):
    state, run = 0, []
    while (token := automaton.jump_tokens[state]) >= 0:
        run.append(pieces[token])
        state = automaton.table[state, automaton.classes[token]]
    return run


def test_jump_forward_spells_fixed_text_as_the_tokenizer_does(model):
    pieces = read_vocabulary(model).pieces
    # The longest first token would be "abb". The space is left out, as " t" is one token.
    automaton = constraints.regex('abbc": (true|yes)', model)
    assert jump_forward_pieces(automaton, pieces) == [b"a", b"bbc", b'":']
    assert jump_forward_pieces(constraints.regex("x(yz)?", model), pieces) == [b"x"]


def test_force_leaves_one_spelling(model):
    pieces = read_vocabulary(model).pieces
    automaton = constraints.regex("abbc[a-c]+", model, force=True)
    assert accepts(automaton, [pieces.index(piece) for piece in (b"a", b"bbc", b"a", b"b")])
    assert not accepts(automaton, "abbcab")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", r"missing \), unterminated subpattern at position 0"),
        (r"(a)\1", "a backreference"),
        (r"a\b", "a word boundary"),
        ("a^b", "an anchor that is not at an end"),
        (r"[^\x00-\U0010ffff]", "matches no text"),
    ],
)
def test_a_pattern_that_cannot_be_enforced_is_refused(model, pattern, message):
    with pytest.raises(ValueError, match=message):
        constraints.regex(pattern, model)


def test_a_pattern_with_too_many_states_is_matched_on_the_host(model):
    pattern = "[ab]*a[ab]{40}"
    grammar = constraints.regex(pattern, model)
    assert isinstance(grammar, constraints.Grammar)
    assert all(re.fullmatch(pattern, text) for text in random_texts(grammar, 10))


def test_a_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[constraints\] extra"):
        constraints.regex("a", model)
