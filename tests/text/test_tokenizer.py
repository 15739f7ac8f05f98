import json

import jax
import numpy as np
import pytest
from support.tiny_text import BOS, EOS, VOCABULARY, byte_ids, write_byte_level_tokenizer

from specjax._checkpoint.files import Checkpoint
from specjax.text._tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hé"}]


@pytest.fixture
def make(tmp_path):
    def make(**config):
        write_byte_level_tokenizer(tmp_path, **config)
        return Tokenizer(Checkpoint(tmp_path))

    return make


def test_bare_text_gets_a_bos_and_is_never_truncated(make):
    assert make().encode("hello there") == [BOS, *byte_ids(b"hello there")]


def test_a_chat_has_only_the_templates_bos(make):
    assert make().encode_chat(HELLO) == [BOS, *byte_ids("[user]hé[bot]".encode())]


def test_special_unknown_and_padding_ids_have_no_text(make):
    assert make().decode([BOS, *byte_ids(b"ok"), VOCABULARY - 1, EOS, -1]) == "ok"


def test_a_row_of_a_result_decodes_as_it_is(make):
    assert make().decode(jax.device_put(np.int32([*byte_ids(b"ok"), EOS, -1]))) == "ok"
    assert make().decode([]) == ""


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("decode", [byte_ids(b"ok")], r"one request's ids.* shape \[1, 2\]"),
        ("decode", [2.0], "one request's ids.* float64"),
        ("encode", ["hi", "there"], "text must be a string, got list"),
        # The template would render these, with the user's words left out.
        ("encode_chat", "hi", "messages must be a list"),
        ("encode_chat", [{"role": "user", "text": "hi"}], "messages must be a list"),
    ],
)
def test_an_argument_of_the_wrong_form_is_refused(make, method, argument, message):
    with pytest.raises(TypeError, match=message):
        getattr(make(), method)(argument)


def test_text_that_is_not_unicode_is_refused(make):
    with pytest.raises(ValueError, match="not valid UTF-8"):
        make().encode("caf\udce9")


def test_a_base_model_cannot_chat(make):
    with pytest.raises(ValueError, match="has no chat template"):
        make(chat_template=None).encode_chat(HELLO)


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        Tokenizer(Checkpoint(tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"version": "1.0", "mod')
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid tokenizer"):
        Tokenizer(Checkpoint(tmp_path))


def test_special_tokens_can_be_kept(make):
    assert make().decode([BOS, *byte_ids(b"ok"), EOS, -1], skip_special_tokens=False) == "<s>ok</s>"


@pytest.mark.parametrize("in_json", [False, True])
@pytest.mark.parametrize("in_config", [False, True])
def test_a_bos_is_added_once_whichever_file_asks_for_it(tmp_path, in_json, in_config):
    write_byte_level_tokenizer(tmp_path, add_bos_token=in_config)
    if not in_json:
        file = tmp_path / "tokenizer.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    encode = Tokenizer(tmp_path).encode
    assert encode("a") == [BOS] * (in_json or in_config) + byte_ids(b"a")
    assert encode("<s>a") == [BOS, *byte_ids(b"a")]


def test_tokens_that_only_the_config_has_are_added(make):
    listed = {"259": {"content": "<t>"}, "258": {"content": "<e>", "special": True}}
    tokenizer = make(added_tokens_decoder=listed, pad_token="<p>", unk_token="<u>")
    # What transformers 5.27 gives.
    assert tokenizer.encode("<e><t><u><p>") == [BOS, 258, 259, 260, 261]
    assert tokenizer.decode([258, 259, 260, 261]) == "<t>"


@pytest.mark.parametrize(
    ("after", "expected"), [("<e>\n", (EOS, 258)), (" </s>", (EOS,)), ("\nUser:<e>", (EOS,))]
)
def test_a_turn_ends_at_the_token_that_the_template_closes_it_with(make, after, expected):
    template = "{% for m in messages %}{{ m.content }}" + after + "{% endfor %}"
    assert make(chat_template=template, additional_special_tokens=["<e>"]).eos_token_ids == expected
