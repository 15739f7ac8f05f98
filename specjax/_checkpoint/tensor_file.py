"""Reads single tensors from a safetensors file, and keeps nothing else of it in memory."""

import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    # A draft head's map to the target's vocabulary.
    "I32": np.int32,
    "I64": np.int64,
}
_CHUNK = 256  # rows that `LazyRows` computes at a time


class TensorFile:
    """A safetensors file whose header has been checked against its size."""

    def __init__(self, path: Path) -> None:
        _validate(path)
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            self._entries: dict[str, Any] = json.loads(file.read(size))
        self._entries.pop("__metadata__", None)
        self._path = path
        self._data_start = 8 + size

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entry(name)["shape"])

    def dtype(self, name: str) -> str:
        """As safetensors spells it."""
        return self._entry(name)["dtype"]

    def find(self, name: str, shape: tuple[int, ...], dtypes: dict[str, Any] = _DTYPES) -> "Stored":
        """`dtypes` says what each acceptable stored dtype is read as."""
        entry = self._entry(name)
        if entry["dtype"] not in dtypes:
            raise ValueError(
                f"tensor {name!r} in {self._path} is stored as {entry['dtype']};"
                f" specjax reads {', '.join(dtypes)}"
            )
        if tuple(entry["shape"]) != shape:
            raise ValueError(
                f"tensor {name!r} in {self._path} has shape {tuple(entry['shape'])},"
                f" but the config implies {shape}"
            )
        start = self._data_start + entry["data_offsets"][0]
        return Stored(self._path, start, shape, np.dtype(dtypes[entry["dtype"]]))

    def _entry(self, name: str) -> dict[str, Any]:
        if name not in self._entries:
            raise ValueError(f"{self._path} has no tensor {name!r}")
        return self._entries[name]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor in its file. `stored[a:b]` reads those rows into a new array, on any thread."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def at(self, index: int) -> "Stored":
        """The tensor of one axis fewer at `index`, still in the file."""
        return Stored(self.path, self.start + index * self._row_bytes, self.shape[1:], self.dtype)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(len(self))
        row_bytes = self._row_bytes
        # The safetensors library maps the file and copies from the map, whose pages count as
        # resident too. A plain read into the result needs half the memory, and is faster.
        data = np.empty((stop - first) * row_bytes, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.start + first * row_bytes)
            if file.readinto(data.data) != data.size:
                raise ValueError(f"{self.path} was truncated while it was being read")
        return data.view(self.dtype).reshape(stop - first, *self.shape[1:])


class LazyRows:
    """Like `Stored`, for `count` rows that `read(slice)` computes, a few at a time."""

    def __init__(self, count: int, read: Callable[[slice], np.ndarray]) -> None:
        first, self._read = read(slice(0, 1)), read
        self.shape, self.dtype = (count, *first.shape[1:]), first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(len(self))
        out = np.empty((stop - first, *self.shape[1:]), self.dtype)
        for start in range(first, stop, _CHUNK):
            out[start - first :][:_CHUNK] = self._read(slice(start, min(start + _CHUNK, stop)))
        return out


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")


def _validate(path: Path) -> None:
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            "reading weights needs safetensors: install specjax with its [hub] extra"
        ) from None
    refuse_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}): download or copy it again"
        ) from None
