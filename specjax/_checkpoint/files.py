"""A checkpoint in the Hugging Face layout, from a folder or from the hub."""

import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax._checkpoint.hub import Repository, UnreachableError
from specjax._checkpoint.tensor_file import Stored, TensorFile

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class Checkpoint:
    """The files and tensors of a folder or, where no folder has that name, of a hub model.

    A file is downloaded when it is first asked for. A downloaded model is never refreshed.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"a model's name must be a hub id or a folder, got {name!r}")
        self.name = os.fspath(name)
        if not self.name:
            raise ValueError("a model's name must be a hub id or a folder, got ''")
        path = Path(os.path.expanduser(self.name))
        self._source: _Folder | Repository
        if path.is_dir():
            self._source = _Folder(path.absolute())
        elif isinstance(name, str) and _HUB_ID.fullmatch(name) and not path.exists():
            self._source = Repository(name)
        elif path.exists():
            raise NotADirectoryError(f"{path} is a file; give the folder that holds config.json")
        else:
            raise FileNotFoundError(f"there is no folder {path}")

    def file(self, filename: str) -> Path | None:
        """The local path of a file, or None if the checkpoint has no such file."""
        try:
            if not self._source.has(filename):
                return None
        except UnreachableError:
            # A model that another program downloaded must load offline, though nothing records
            # which of the optional files it lacks.
            if isinstance(self._source, Repository) and self._source.is_cached:
                return None
            raise
        return self._source.fetch(filename)

    def required_file(self, filename: str) -> Path:
        if (path := self.file(filename)) is None:
            raise FileNotFoundError(f"{self.name} has no {filename}")
        return path

    def json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the checkpoint has no such file."""
        path = self.file(filename)
        return None if path is None else _read_object(path)

    def config(self) -> dict[str, Any]:
        return _read_object(self.required_file("config.json"))

    @property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self._locations)

    @property
    def size(self) -> int:
        """How many numbers its tensors hold."""
        return sum(file.size for file in set(self._locations.values()))

    def tensor(self, name: str, shape: Sequence[int]) -> np.ndarray:
        """Reads a tensor of the given shape into a new array, in its stored dtype."""
        return self.stored(name, shape)[:].reshape(shape)

    def stored(self, name: str, shape: Sequence[int]) -> Stored:
        """Like `tensor`, but returns a handle that reads on demand."""
        if name not in self._locations:
            raise ValueError(f"{self.name} has no tensor {name!r}")
        return self._locations[name].find(name, tuple(shape))

    @functools.cached_property
    def _locations(self) -> dict[str, TensorFile]:
        """Each tensor's file. All are opened now, so a bad shard shows before any is read."""
        if path := self.file(_WEIGHTS):
            file = TensorFile(path)
            return dict.fromkeys(file.names, file)
        shards = self._read_index()
        filenames = sorted(set(shards.values()))
        for filename in filenames:
            if not self._source.has(filename):
                raise FileNotFoundError(
                    f"{self.name} lacks {filename}, a shard that {_INDEX} lists"
                )
        files = {filename: TensorFile(self._source.fetch(filename)) for filename in filenames}
        return {name: files[filename] for name, filename in shards.items()}

    def _read_index(self) -> dict[str, str]:
        index = self.json(_INDEX)
        if index is None:
            if any(self._source.has(filename) for filename in _PICKLES):
                raise ValueError(
                    f"{self.name} has only PyTorch .bin weights, and specjax reads safetensors:"
                    " load it in transformers and call save_pretrained"
                )
            raise FileNotFoundError(f"{self.name} has neither {_WEIGHTS} nor {_INDEX}")
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_inside, shards.values())):
            raise ValueError(
                f"{_INDEX} of {self.name} needs a weight_map from tensors to the checkpoint's files"
            )
        return shards


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def has(self, filename: str) -> bool:
        return (self._path / filename).is_file()

    def fetch(self, filename: str) -> Path:
        return self._path / filename


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # Given bytes, it skips a byte order mark.
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def _is_inside(filename: object) -> bool:
    if not isinstance(filename, str):
        return False
    return not Path(filename).is_absolute() and ".." not in Path(filename).parts
