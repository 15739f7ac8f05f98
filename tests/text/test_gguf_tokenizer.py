"""The tokenizer, the chat template and the EOS ids that a GGUF file's metadata gives."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from support import tiny_gguf
from support.tiny_text import write_byte_level_tokenizer

from specjax._checkpoint.files import Checkpoint
from specjax.constraints._vocabulary import read_vocabulary
from specjax.text import Tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
CHAT = [{"role": "user", "content": "Is 12345 prime?"}]
PIECES = [
    *"aZ19 \t\n.'é—日😀",
    "  ",
    "\r\n",
    "'ll",
    " the",
    "3.14",
    "e\u0301",
    "</s>",
    "<|im_end|>",
]


def written(tmp_path, metadata):
    return tiny_gguf.write(tmp_path / "a.gguf", {"general.architecture": "llama"} | metadata, {})


@pytest.fixture
def byte_level(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return tiny_gguf.byte_level_metadata(tmp_path)


def assert_same(file, folder, texts=()):
    found, expected, rng = Tokenizer(file), Tokenizer(folder), np.random.default_rng(0)
    for text in (*texts, *("".join(rng.choice(PIECES, 20)) for _ in range(200))):
        tokens = expected.encode(text)
        assert found.encode(text) == tokens
        assert found.decode(tokens) == expected.decode(tokens)
    assert found.encode_chat(CHAT) == expected.encode_chat(CHAT)
    assert read_vocabulary(file).pieces == read_vocabulary(folder).pieces


def test_it_equals_the_tokenizer_that_it_came_from(byte_level, tmp_path):
    assert_same(written(tmp_path, byte_level), tmp_path)


@pytest.mark.long
def test_smollm2s_equals_its_tokenizer_json(tmp_path):
    cached = huggingface_hub.try_to_load_from_cache(SMOLLM2, "tokenizer_config.json")
    if not isinstance(cached, str):
        pytest.skip(f"{SMOLLM2} has not been downloaded")
    folder = Path(cached).parent
    file = written(tmp_path, tiny_gguf.byte_level_metadata(folder, "smollm"))
    assert_same(file, folder, [Path(__file__).read_text(encoding="utf-8")])


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["1111", "Ġ1", "'", "S"]),
        ("smollm", ["1", "1", "1", "1", "Ġ", "1", "'", "S"]),
        ("llama-bpe", ["111", "1", "Ġ", "1", "'S"]),
        ("qwen2", ["1", "1", "1", "1", "Ġ", "1", "'S"]),
    ],
)
def test_the_pre_tokenizer_is_known_by_its_name(pre, expected, tmp_path):
    merges = ["1 1", "11 11", "11 1", "Ġ 1", "' S"]
    tokens = [*"1Ġ'S", *(merge.replace(" ", "") for merge in merges)]
    values = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    values["add_bos_token"] = False
    file = written(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert [tokens[token] for token in Tokenizer(file).encode("1111 1'S")] == expected


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [(True, ["▁a", "bc", "▁", "<0xC3>", "<0xA9>"]), (False, ["a", "bc", "▁", "<0xC3>", "<0xA9>"])],
)
def test_sentence_piece_joins_the_best_pair_first(prefix, expected, tmp_path):
    tokens = [
        "<unk>",
        "<s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abc",
        "ab",
        "▁a",
        "bc",
    ]
    values = {"model": "llama", "tokens": tokens, "token_type": [2, 3] + [6] * 256 + [1] * 7}
    values |= {"scores": [0.0] * 262 + [-3.0, -2.0, -1.0], "bos_token_id": 1}
    values["add_space_prefix"] = prefix
    tokenizer = Tokenizer(written(tmp_path, {f"tokenizer.ggml.{k}": v for k, v in values.items()}))
    assert [tokens[token] for token in tokenizer.encode("abc é")] == ["<s>", *expected]
    assert tokenizer.decode(tokenizer.encode("abc é")) == "abc é"


def test_a_control_token_that_ends_a_turn_is_eos_too(tmp_path):
    values = {"tokens": ["<eos>", "</s>", "<|im_end|>", "<s>"], "token_type": [1, 3, 3, 3]}
    values["eos_token_id"] = 1
    file = written(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert Checkpoint(file).json("generation_config.json")["eos_token_id"] == [1, 2]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "falcon", "the pre-tokenizer 'falcon' is not implemented"),
        ("model", "bert", "the tokenizer 'bert' is not implemented"),
        ("tokens", None, "it has no tokenizer.ggml.tokens"),
        ("token_type", [1], "258 tokens, but 1 token types"),
        ("bos_token_id", 258, "bos_token_id=258 is not in the vocabulary"),
        ("merges", ["no such"], "is not a valid tokenizer"),
    ],
)
def test_refusals(byte_level, key, value, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Tokenizer(written(tmp_path, byte_level | {f"tokenizer.ggml.{key}": value}))
