"""Checkpoints in folders. test_hub.py covers those on the hub."""

import codecs
import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from specjax._checkpoint.files import Checkpoint

INDEX = "model.safetensors.index.json"
TENSORS = {
    "a": np.arange(15).reshape(3, 5).astype(ml_dtypes.bfloat16),
    "b": np.linspace(-1, 1, 7, dtype=np.float32),
    "c": np.linspace(2, 3, 6, dtype=np.float16).reshape(2, 3),
}


@pytest.fixture
def single(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors", metadata={"format": "pt"})
    return tmp_path


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": TENSORS["a"], "c": TENSORS["c"]}, tmp_path / "one.safetensors")
    save_file({"b": TENSORS["b"]}, tmp_path / "two.safetensors")
    write_index(tmp_path, a="one.safetensors", b="two.safetensors", c="one.safetensors")
    return tmp_path


def write_index(folder, **weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def read_a(folder):
    return Checkpoint(folder).tensor("a", (3, 5))


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_reads_tensors_in_their_stored_dtype(request, layout):
    checkpoint = Checkpoint(request.getfixturevalue(layout))
    assert checkpoint.tensor_names == set(TENSORS)
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(
            checkpoint.tensor(name, expected.shape), expected, strict=True
        )


def test_folder_names(single, monkeypatch):
    monkeypatch.setenv("HOME", str(single.parent))
    monkeypatch.chdir(single.parent)
    checkpoints = [Checkpoint(name) for name in (str(single), f"~/{single.name}", single.name)]
    monkeypatch.chdir("/")
    for checkpoint in checkpoints:
        assert checkpoint.file("model.safetensors").samefile(single / "model.safetensors")
        assert checkpoint.file("tokenizer.json") is None
        assert checkpoint.json("tokenizer.json") is None


def test_bad_names(single):
    for name in (single / "absent", str(single / "absent"), "./absent", "a/b/c", "~/absent"):
        with pytest.raises(FileNotFoundError, match="there is no folder"):
            Checkpoint(name)
    with pytest.raises(NotADirectoryError, match="is a file; give the folder"):
        Checkpoint(single / "model.safetensors")
    with pytest.raises(ValueError, match="a hub id or a folder, got ''"):
        Checkpoint("")
    with pytest.raises(TypeError, match="a hub id or a folder, got None"):
        Checkpoint(None)


def test_json_from_a_windows_editor(tmp_path):
    (tmp_path / "a.json").write_bytes(codecs.BOM_UTF8 + '{\r\n "é": 1\r\n}\r\n'.encode())
    assert Checkpoint(tmp_path).json("a.json") == {"é": 1}


@pytest.mark.parametrize(
    "content", [b"", b'{"a": ', b'{"a": "\xff"}', b"[1]", pytest.param(b"[" * 100_000, id="deep")]
)
def test_bad_json_names_the_file(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.json (is not valid JSON|must hold a JSON object)"):
        Checkpoint(tmp_path).json("a.json")


def test_missing_tensor_and_wrong_shape(single):
    with pytest.raises(ValueError, match="has no tensor 'd'"):
        Checkpoint(single).tensor("d", (1,))
    with pytest.raises(ValueError, match=r"'a' .* has shape \(3, 5\), .* implies \(5, 3\)"):
        Checkpoint(single).tensor("a", (5, 3))


def test_integer_tensor(tmp_path):
    save_file({"a": np.zeros((3, 5), np.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is stored as I8"):
        read_a(tmp_path)


@pytest.mark.parametrize("keep", [0, 4, 30, -1])
def test_truncated_file(single, keep):
    path = single / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated or damaged"):
        read_a(single)


def test_file_truncated_after_it_was_opened(single):
    checkpoint = Checkpoint(single)
    checkpoint.tensor("a", (3, 5))
    os.truncate(single / "model.safetensors", 8)
    with pytest.raises(ValueError, match="truncated while it was being read"):
        checkpoint.tensor("a", (3, 5))


def test_clone_without_git_lfs(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        read_a(tmp_path)


def test_bad_shard_shows_before_any_tensor_is_read(sharded):
    os.truncate(sharded / "two.safetensors", 20)
    with pytest.raises(ValueError, match=r"two\.safetensors is truncated"):
        read_a(sharded)
    (sharded / "two.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks two\.safetensors"):
        read_a(sharded)


def test_index_that_names_the_wrong_shard(sharded):
    write_index(sharded, a="two.safetensors")
    with pytest.raises(ValueError, match=r"two\.safetensors has no tensor 'a'"):
        read_a(sharded)


def test_index_must_name_files_of_the_checkpoint(sharded):
    shard = sharded / "one.safetensors"
    for filename in (None, str(shard), f"../{sharded.name}/{shard.name}"):
        write_index(sharded, a=filename)
        with pytest.raises(ValueError, match="needs a weight_map"):
            read_a(sharded)


def test_no_weights(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has neither model\.safetensors nor"):
        read_a(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match=r"only PyTorch \.bin weights"):
        read_a(tmp_path)


def test_missing_extra(single, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"needs safetensors.*\[hub\]"):
        read_a(single)
    with pytest.raises(ImportError, match=r"needs huggingface_hub.*\[hub\]"):
        Checkpoint("someone/model")


READ_ALL = """
import re, sys
from pathlib import Path
from specjax._checkpoint.files import Checkpoint

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

checkpoint = Checkpoint(sys.argv[1])
names = checkpoint.tensor_names
before = kilobytes("VmRSS")
for name in names:
    checkpoint.tensor(name, (4 << 20,))
print(kilobytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_keeps_one_tensor_resident(tmp_path):
    tensor = np.ones(4 << 20, np.float32)
    save_file(dict.fromkeys("abcd", tensor), tmp_path / "model.safetensors")
    growth = int(subprocess.check_output([sys.executable, "-c", READ_ALL, tmp_path])) * 1024
    assert growth < 1.5 * tensor.nbytes
