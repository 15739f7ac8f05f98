"""What Recycle has learned outlives the process."""

from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from support.tiny_text import write_byte_level_tokenizer
from support.toys import counting

import specjax
from specjax import drafters, models, text

TARGET, DRAFTER = counting(), drafters.Recycle(4)
# It was saved after `generate()`.
VERSION_1 = Path(__file__).with_name("memory_version_1.safetensors")


def generate(memory=None):
    options = {"max_new_tokens": 9, "adaptive": False, "memory": memory}
    return specjax.generate(TARGET, DRAFTER, [[0]], **options)


@pytest.fixture
def tokenizer(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return text.Tokenizer(tmp_path)


@pytest.fixture
def saved(tmp_path, tokenizer):
    drafters.save_memory(path := tmp_path / "memory", generate().memory, tokenizer)
    return path


def test_a_small_file_drafts_as_well_as_the_memory_did(saved, tokenizer):
    first = generate()
    kept, loaded = generate(first.memory), generate(drafters.load_memory(saved, tokenizer))
    assert loaded.tokens.tolist() == first.tokens.tolist()
    assert loaded.rounds == kept.rounds < first.rounds
    assert saved.stat().st_size < 10_000


@pytest.mark.long
def test_a_memory_from_a_mesh_is_saved(tmp_path, tokenizer):
    golden = Path(__file__).parents[1] / "models" / "golden" / "llama"
    target = models.from_pretrained(golden, mesh=jax.make_mesh((1, 1), ("data", "model")))
    state = specjax.init(target, DRAFTER, [[1, 2, 3]], max_new_tokens=2, adaptive=False)
    drafters.save_memory(tmp_path / "memory", state.result().memory, tokenizer)
    assert len(safetensors.numpy.load_file(tmp_path / "memory")["logits_0"]) == 3


def test_version_1_opens_whole(tmp_path, tokenizer):
    memory = drafters.load_memory(VERSION_1, tokenizer)
    assert generate(memory).rounds < generate().rounds
    drafters.save_memory(tmp_path / "again", memory, tokenizer)
    np.testing.assert_equal(*map(safetensors.numpy.load_file, (tmp_path / "again", VERSION_1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a safetensors file"),
        (lambda data: data[:-9], "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'"I32"', b'"F32"'), "checksum"),
        (lambda data: data.replace(b'"logits_0"', b'"logits_9"'), "is damaged"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "newer specjax"),
        (lambda data: safetensors.numpy.save({"weight": np.ones(3)}), "not a memory"),
    ],
)
def test_a_bad_file_is_refused(saved, tokenizer, change, message):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        drafters.load_memory(saved, tokenizer)


def test_another_vocabulary_is_refused_by_name(saved, tmp_path):
    (other := tmp_path / "other").mkdir()
    layout = (tmp_path / "tokenizer.json").read_text()
    swapped = layout.replace('"a":', '"\0":').replace('"b":', '"a":').replace('"\0":', '"b":')
    (other / "tokenizer.json").write_text(swapped)
    with pytest.raises(ValueError, match=f"saved for the tokenizer of '{tmp_path}'"):
        drafters.load_memory(saved, text.Tokenizer(other))


def test_bad_arguments_leave_the_old_file(saved, tokenizer):
    before = saved.read_bytes()
    with pytest.raises(TypeError, match="memory must be a Recycle's"):
        drafters.save_memory(saved, None, tokenizer)
    with pytest.raises(TypeError, match=r"text\.Tokenizer"):
        drafters.save_memory(saved, generate().memory, "a/name")
    with pytest.raises(FileNotFoundError):
        drafters.load_memory(saved.with_name("absent"), tokenizer)
    assert saved.read_bytes() == before
