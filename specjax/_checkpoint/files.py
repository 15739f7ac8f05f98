"""A checkpoint in the Hugging Face layout, from a folder, a GGUF file or the hub."""

import functools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from specjax._checkpoint.hub import Repository, UnreachableError
from specjax._checkpoint.scaled import apply_scales
from specjax._checkpoint.tensor_file import TensorFile

if TYPE_CHECKING:
    from specjax._checkpoint.gguf.file import GgufFile

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(.+)", re.ASCII)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class Checkpoint:
    """The files and tensors of a folder or, where no folder has that name, of a hub model.

    A file is downloaded when it is first asked for. A downloaded model is never refreshed.

    Attributes:
        gguf: set if the name is that of a GGUF file, which is then downloaded at once. `json`
            answers from its metadata, and `gguf.model.with_gguf_weights` gives its tensors.
        undetermined: files that were taken to be absent because the hub could not be asked.
    """

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the model must be a GGUF file, a hub id or a folder, got {name!r}")
        self.name = os.fspath(name)
        if not self.name:
            raise ValueError("the model must be a GGUF file, a hub id or a folder, got ''")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise TypeError(f"revision must name a branch, a tag or a commit, got {revision!r}")
        path = Path(os.path.expanduser(self.name))
        if revision is not None and path.exists():
            raise ValueError(f"a revision is for a model on the hub, and {path} is local")
        self.undetermined: set[str] = set()
        self._source: _Folder | Repository
        self.gguf: GgufFile | None = None
        on_hub = _HUB_GGUF.fullmatch(name) if isinstance(name, str) and not path.exists() else None
        if on_hub or _is_gguf(path):
            # Importing the gguf package takes a moment that other checkpoints need not wait.
            from specjax._checkpoint.gguf import file

            if on_hub:
                path = file.download(Repository(on_hub[1], revision), self.name, on_hub[2])
            self.gguf = file.GgufFile(path.absolute())
        elif path.is_dir():
            self._source = _Folder(path.absolute())
        elif isinstance(name, str) and _HUB_ID.fullmatch(name) and not path.exists():
            self._source = Repository(name, revision)
        elif path.exists():
            raise NotADirectoryError(
                f"{path} is a file; give the folder that holds config.json, or a GGUF file"
            )
        else:
            raise FileNotFoundError(f"there is no folder {path}")

    def file(self, filename: str) -> Path | None:
        """The local path of a file, or None if the checkpoint has no such file."""
        if self.gguf is not None:
            return None
        try:
            if not self._source.has(filename):
                return None
        except UnreachableError:
            # A model that another program downloaded must load offline, though nothing records
            # which of the optional files it lacks.
            if isinstance(self._source, Repository) and self._source.is_cached:
                self.undetermined.add(filename)
                return None
            raise
        return self._source.fetch(filename)

    def required_file(self, filename: str) -> Path:
        if (path := self.file(filename)) is None:
            raise FileNotFoundError(f"{self.name} has no {filename}")
        return path

    def json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the checkpoint has no such file."""
        if self.gguf is not None:
            return self.gguf.json(filename)
        path = self.file(filename)
        return None if path is None else _read_object(path)

    def config(self) -> dict[str, Any]:
        if (config := self.json("config.json")) is None:
            raise FileNotFoundError(
                f"{self.name} has no config.json; for a GGUF model, give the file's path,"
                " or on the hub a name like org/repo:Q4_K_M"
            )
        return config

    @property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self._tensors)

    @property
    def size(self) -> int:
        """How many numbers its tensors hold."""
        return sum(math.prod(file.shape(name)) for name, file in self._tensors.items())

    def tensor(self, name: str, shape: Sequence[int]) -> np.ndarray:
        """Reads a tensor of the given shape into a new array, in its stored dtype."""
        return self.stored(name, shape)[:].reshape(shape)

    def stored(self, name: str, shape: Sequence[int]) -> Any:
        """Like `tensor`, but returns a handle that reads on demand."""
        if name not in self._tensors:
            raise ValueError(f"{self.name} has no tensor {name!r}")
        return self._tensors[name].find(name, tuple(shape))

    @functools.cached_property
    def _tensors(self) -> dict[str, Any]:
        return apply_scales(self._locations, lambda: self.json("config.json"))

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


def _is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes: some programs store a model under its hash."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # Given bytes, it skips a byte order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def _is_inside(filename: object) -> bool:
    if not isinstance(filename, str):
        return False
    return not Path(filename).is_absolute() and ".." not in Path(filename).parts
