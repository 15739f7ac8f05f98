"""Saves and loads what `Recycle` has learned. docs/drafters.md describes the format."""

import hashlib
import itertools
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax._sharding.mesh import PerDevice, to_host
from specjax._util.checks import is_traced
from specjax._util.files import write_atomically
from specjax.drafters._recycle import Memory
from specjax.drafters._successors import SHAPE, shared_tables

_FORMAT, _VERSION = "specjax.Recycle", 1


def save_memory(path: str | os.PathLike[str], memory: Any, tokenizer: Any) -> None:
    """Writes the `memory` of a result with `Recycle` to a safetensors file, atomically.

    It holds the target's predictions after the contexts that it saw, from which parts of the
    prompts and answers could be recovered.

    Args:
        tokenizer: the target's `text.Tokenizer`. The file names it.
    """
    import safetensors.numpy

    if is_traced(memory):
        raise TypeError("memory must be concrete: save it outside jit")
    if isinstance(memory, PerDevice):
        memory = to_host(memory.tree)
    if not isinstance(memory, Memory):
        raise TypeError(
            "memory must be a Recycle's result.memory, or its part of a Merge's,"
            f" got {type(memory).__name__}"
        )
    table = np.asarray(memory.table)[0]
    tensors = {name: table[rows][table[rows, 1] > 0] for name, rows in shared_tables().items()}
    name, vocabulary = _identify(tokenizer)
    metadata = {"format": _FORMAT, "version": str(_VERSION), "sha256": _digest(tensors)}
    metadata |= {"tokenizer": name, "vocabulary": vocabulary}
    write_atomically(Path(path).expanduser(), safetensors.numpy.save(tensors, metadata))


def load_memory(path: str | os.PathLike[str], tokenizer: Any) -> Any:
    """What `save_memory` wrote, for the `memory` of a call with `Recycle`.

    Args:
        tokenizer: the target's `text.Tokenizer`. A file for another vocabulary is refused.
    """
    tensors, metadata = _read(Path(path).expanduser())
    name, vocabulary = _identify(tokenizer)
    if metadata.get("vocabulary") != vocabulary:
        raise ValueError(
            f"{path} was saved for the tokenizer of {metadata.get('tokenizer', '')!r:.200},"
            f" whose vocabulary is not that of {name!r}"
        )
    table = np.zeros(SHAPE, np.int32)
    for source, rows in shared_tables().items():
        entries = tensors[source]
        table[0, rows][entries[:, 0] & (rows.stop - rows.start - 1)] = entries
    return Memory(jnp.asarray(table), jnp.int32(0))


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    import safetensors

    path.open("rb").close()  # for Python's own errors, which name the file and the cause
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} is not a memory that specjax saved")
            if (version := metadata.get("version")) != str(_VERSION):
                raise ValueError(f"{path} has version {version!r:.20}, which needs a newer specjax")
            tensors = {name: file.get_tensor(name) for name in shared_tables()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    well_formed = all(t.dtype == np.int32 and t.shape[1:] == SHAPE[2:] for t in tensors.values())
    if not well_formed or _digest(tensors) != metadata.get("sha256"):
        raise ValueError(f"{path} is damaged: its tables do not match its checksum")
    return tensors, metadata


def _digest(tensors: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def _identify(tokenizer: Any) -> tuple[str, str]:
    """Its model's name, and a hash of its tokens' spellings."""
    if not hasattr(tokenizer, "_spelling"):
        raise TypeError(f"tokenizer must be a text.Tokenizer, got {type(tokenizer).__name__}")
    every = (tokenizer._spelling(token, skip_special_tokens=False) for token in itertools.count())
    spellings = "\0".join(itertools.takewhile(lambda spelling: spelling is not None, every))
    return str(tokenizer._checkpoint.name), hashlib.sha256(spellings.encode()).hexdigest()
