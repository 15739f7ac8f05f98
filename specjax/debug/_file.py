"""The stored form of a trace: safetensors with `text`, and `<round>/<field>` for each round.

A change that an earlier reader would misread needs a new `VERSION`, and `read` must go on opening
every earlier one.
"""

import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from specjax._util.checks import Arguments

FORMAT = "specjax.trace"
VERSION = 1

Round = dict[str, np.ndarray]

FIELDS: dict[str, tuple[Any, str]] = {
    "tree_tokens": (np.int32, "B N"),
    "tree_parents": (np.int32, "B N"),
    "tree_valid": (np.bool_, "B N"),
    "tokens": (np.int32, "B A"),
    "path": (np.int32, "B A"),
    "count": (np.int32, "B"),
    "logits": (np.float32, "B V"),
    "own_token": (np.int32, "B"),
    "status": (np.int32, "B"),
    "lengths": (np.int32, "B"),
    "committed": (np.int32, "B"),
}
_OPTIONAL_GROUPS: tuple[dict[str, tuple[Any, str]], ...] = (
    {"cache": (np.float32, "R layers F"), "cache_index": (np.int32, "R 2")},
    {"recurrent": (np.float32, "B recurrent_layers G")},
)


def write(path: Path, text: np.ndarray, rounds: list[Round]) -> None:
    tensors = {"text": text}
    for i, entry in enumerate(rounds):
        tensors |= {f"{i}/{name}": np.ascontiguousarray(array) for name, array in entry.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "rounds": str(len(rounds))}
    data = _safetensors().numpy.save(tensors, metadata)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[np.ndarray, list[Round]]:
    safetensors = _safetensors()
    path.open("rb").close()  # Python's errors name the file and the cause; the library's do not
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            try:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return _unpack(tensors, int(metadata.get("rounds", "")))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path} is a damaged trace: {error}") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from None


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{path} is a safetensors file, but not a specjax trace")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} is a trace of format version {version}, and this specjax reads up to "
            f"version {VERSION}: upgrade specjax"
        )


def _unpack(tensors: dict[str, np.ndarray], count: int) -> tuple[np.ndarray, list[Round]]:
    def require(arguments: Arguments, name: str, dtype: Any, shape: str) -> np.ndarray:
        if name not in tensors or tensors[name].dtype != dtype:
            raise ValueError(f"it has no {np.dtype(dtype)} tensor {name!r}")
        arguments.shape(name, tensors[name].shape, shape)
        return tensors[name]

    text, rounds = require(Arguments(), "text", np.int32, "B L"), []
    for i in range(count):
        fields, arguments = dict(FIELDS), Arguments(B=len(text))
        for group in _OPTIONAL_GROUPS:
            if any(f"{i}/{name}" in tensors for name in group):
                fields |= group
        rounds.append({name: require(arguments, f"{i}/{name}", *fields[name]) for name in fields})
    return text, rounds


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise ImportError(
            "saving and loading traces needs safetensors: install specjax with its [hub] extra"
        ) from None
    return safetensors
