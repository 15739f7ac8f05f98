"""Opening a GGUF file, whole or split, and refusing one that is damaged."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from support import tiny_gguf

from specjax._checkpoint.files import Checkpoint
from specjax._nn.formats.blocks import QuantizedRows

METADATA, TENSORS = tiny_gguf.llama(8, 8, lambda name, rows: np.ones((rows, 8), np.float32))
METADATA["tokenizer.ggml.tokens"] = list("abcdefgh")


@pytest.fixture
def whole(tmp_path):
    return tiny_gguf.write(tmp_path / "a.gguf", METADATA, TENSORS)


@pytest.fixture
def split(tmp_path):
    tiny_gguf.write(tmp_path / "b.gguf", METADATA, TENSORS, split_max_tensors=5)
    return sorted(tmp_path.glob("b-*"))


def refusal(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=rf"\A.*{path.name}.*\Z") as caught:  # in one line
        Checkpoint(path)
    return str(caught.value)


def test_a_file_is_known_by_its_first_bytes_too(whole):
    assert Checkpoint(whole.rename(whole.with_name("sha256-1f"))).config()["model_type"] == "llama"


def test_any_part_opens_a_split_file(split):
    assert [Checkpoint(part).gguf.tensors.keys() for part in split] == [TENSORS.keys()] * 3


def test_a_part_that_is_missing_or_renamed(split):
    renamed = split[1].rename(split[1].with_name("c.gguf"))
    with pytest.raises(FileNotFoundError, match=r"no file .*b-00002-of-00003\.gguf, which belongs"):
        Checkpoint(split[0])
    with pytest.raises(ValueError, match="is one of 3 parts"):
        Checkpoint(renamed)


def test_a_file_that_is_missing_or_in_a_folder(whole):
    with pytest.raises(FileNotFoundError, match=r"there is no file .*absent\.gguf"):
        Checkpoint("absent.gguf")
    with pytest.raises(FileNotFoundError, match="for a GGUF model, give the file's path"):
        Checkpoint(whole.parent).config()


def test_a_file_cut_anywhere(whole):
    data = whole.read_bytes()
    for length in (*range(4, 1200, 7), len(data) - 1):
        assert "truncated or damaged" in refusal(whole, data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"<!DOCTYPE html>\n<html>", "is not a GGUF file: it begins with b'<!DO'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (struct.pack("<4sIQQ", b"GGUF", 1, 0, 0), "is version 1"),
        (struct.pack(">4sIQQ", b"GGUF", 3, 0, 0), "is big-endian"),
    ],
)
def test_a_foreign_file(tmp_path, data, message):
    assert message in refusal(tmp_path / "a.gguf", data)


@pytest.mark.parametrize("size", [2**31, 2**40, 2**63, 2**64 - 1])
@pytest.mark.parametrize(
    ("after", "skip"),
    [
        (b"GGUF", 4),  # the number of tensors
        (b"GGUF", 12),  # of keys
        (b"GGUF", 20),  # a key's length
        (b"tokenizer.ggml.tokens", 8),  # an array's length
        (b"tokenizer.ggml.tokens", 16),  # a string's in it
        (b"token_embd.weight", 0),  # a tensor's number of axes
        (b"token_embd.weight", 4),  # its width
        (b"token_embd.weight", 24),  # its offset
    ],
)
def test_an_absurd_size(whole, after, skip, size):
    data = bytearray(whole.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, size)
    assert "truncated or damaged" in refusal(whole, data)


def test_tensors_that_overlap(whole):
    data = bytearray(whole.read_bytes())
    data[data.index(b"token_embd.weight") + 41] = 32  # its offset
    assert "'token_embd.weight' and 'output.weight' overlap" in refusal(whole, data)


def test_an_unknown_type(whole):
    data = bytearray(whole.read_bytes())
    data[data.index(b"token_embd.weight") + 37] = 200
    assert "type number 200, of tensor 'token_embd.weight'" in refusal(whole, data)


LOAD = """
import re, sys
from pathlib import Path
import gguf, jax
from specjax import models

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

jax.devices()
before = kilobytes("VmRSS")
models.from_pretrained(sys.argv[1], implementation="ffi")
print(kilobytes("VmHWM") - before)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_the_weights_once(tmp_path):
    def matrix(name, rows):
        return QuantizedRows("Q8_0", (rows, 1024), np.zeros((rows, 1088), np.uint8))

    metadata, tensors = tiny_gguf.llama(1024, 120_000, matrix)
    del tensors["output.weight"]  # so that one matrix is nearly all of it, and has two uses
    path = tiny_gguf.write(tmp_path / "a.gguf", metadata, tensors)
    growth = int(subprocess.check_output([sys.executable, "-c", LOAD, path])) * 1024
    assert growth < 1.3 * path.stat().st_size
