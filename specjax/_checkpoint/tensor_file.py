"""Reads single tensors from a safetensors file, and keeps nothing else of it in memory."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "I64": np.int64,  # a draft head's map to the target's vocabulary
}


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

    @property
    def size(self) -> int:
        return sum(math.prod(entry["shape"]) for entry in self._entries.values())

    def find(self, name: str, shape: tuple[int, ...]) -> "Stored":
        if name not in self._entries:
            raise ValueError(f"{self._path} has no tensor {name!r}")
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"tensor {name!r} in {self._path} is stored as {entry['dtype']};"
                f" specjax reads {', '.join(_DTYPES)}"
            )
        if tuple(entry["shape"]) != shape:
            raise ValueError(
                f"tensor {name!r} in {self._path} has shape {tuple(entry['shape'])},"
                f" but the config implies {shape}"
            )
        start = self._data_start + entry["data_offsets"][0]
        return Stored(self._path, start, shape, np.dtype(_DTYPES[entry["dtype"]]))


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor in its file. `stored[a:b]` reads those rows into a new array, on any thread."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(len(self))
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        # The safetensors library maps the file and copies from the map, whose pages count as
        # resident too. A plain read into the result needs half the memory, and is faster.
        data = np.empty((stop - first) * row_bytes, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.start + first * row_bytes)
            if file.readinto(data.data) != data.size:
                raise ValueError(f"{self.path} was truncated while it was being read")
        return data.view(self.dtype).reshape(stop - first, *self.shape[1:])


def _validate(path: Path) -> None:
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            "reading weights needs safetensors: install specjax with its [hub] extra"
        ) from None
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    try:
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}): download or copy it again"
        ) from None
