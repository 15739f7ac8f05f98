"""Reads the header of one GGUF file: its metadata, and where its tensors lie."""

import dataclasses
import functools
import itertools
import math
import struct
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from specjax._checkpoint.gguf.tensor import GgufTensor
from specjax._checkpoint.tensor_file import Stored, refuse_lfs_pointer

try:
    import gguf
except ImportError:
    raise ModuleNotFoundError(
        "reading a GGUF file needs gguf: install specjax with its [hub] extra", name="gguf"
    ) from None

_START = struct.Struct("<4sIQQ")  # the magic, the version, and how many tensors and keys follow
_LENGTH = struct.Struct("<Q")
# Far beyond any model. Without these, a damaged count could take minutes to show.
_MAX_ENTRIES, _MAX_ARRAY = 1 << 14, 1 << 22
_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # Python scalars, strings and lists
    tensors: dict[str, GgufTensor]


def read_header(path: Path) -> Header:
    status = path.stat()
    return _read(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=4)  # the tokenizer, the model and a constraint each ask for it
def _read(path: Path, modified: int, size: int) -> Header:
    """`modified` and `size` are there for the cache, so that a changed file is read again."""
    _check_start(path)
    try:
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except NotImplementedError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (ValueError, KeyError, OverflowError, struct.error) as error:
        raise _damaged(path, " ".join(str(error).split())) from None
    return Header(metadata, {tensor.name: _tensor(path, tensor) for tensor in reader.tensors})


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({reason:.100}): download or copy it again")


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(_START.size)
    if not start.startswith(b"GGUF"):
        refuse_lfs_pointer(path)
        raise ValueError(f"{path} is not a GGUF file: it begins with {start[:4]!r}")
    if len(start) < _START.size:
        raise _damaged(path, f"it has {len(start)} bytes")
    _, version, tensors, keys = _START.unpack(start)
    if version not in (2, 3):
        found = "big-endian" if version and not version % 65536 else f"version {version}"
        raise ValueError(f"{path} is {found}; specjax reads little-endian GGUF 2 and 3")
    if max(tensors, keys) > _MAX_ENTRIES:
        raise _damaged(path, f"its header claims {tensors} tensors and {keys} keys")


class _Reader(gguf.GGUFReader):
    """Checks each read against the file's size, and reads an array in one piece.

    The base class makes NumPy views of every element, which takes seconds for a vocabulary. It also
    loops over any count that it finds.
    """

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        if end > len(self.data):
            raise ValueError(f"it has {len(self.data)} bytes, and needs at least {end}")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            if (kind := int(field.parts[4][0])) not in gguf.GGML_QUANT_SIZES:
                raise NotImplementedError(
                    f"the type number {kind}, of tensor {field.name!r:.80}, is not implemented"
                )
            dims = field.parts[3].tolist()
            if not dims or not 0 < math.prod(dims) < 2**48:
                raise ValueError(f"its header claims a tensor of shape {dims[::-1]}")
            if (offset := int(field.parts[5][0])) > len(self.data):  # a sum with it could overflow
                raise ValueError(f"it has {len(self.data)} bytes, and needs at least {offset}")
        super()._build_tensors(start_offs, fields)
        # Tensors that shared their bytes could make a small file into a model of any size.
        for one, after in itertools.pairwise(sorted(self.tensors, key=lambda t: t.data_offset)):
            if one.data_offset + one.n_bytes > after.data_offset:
                raise ValueError(f"the tensors {one.name!r} and {after.name!r} overlap")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, first = self.data.data, int(orig_offs) + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if count > _MAX_ARRAY:
            raise ValueError(f"its header claims an array of {count} values")
        if kind == gguf.GGUFValueType.STRING:
            values, end = _strings(data, first, count)
        elif kind in self.gguf_scalar_to_np:
            numbers = self._get(first, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), first + numbers.nbytes
        else:
            raise ValueError(f"it has an array of the value type {kind}")
        # The base class only adds up the sizes of the parts that it reads itself.
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY]


def _strings(data: memoryview, offset: int, count: int) -> tuple[list[str], int]:
    """`count` strings, each after its length, and the offset of what follows them."""
    strings, length_at, size = [], _LENGTH.unpack_from, len(data)
    for _ in range(count):
        first = offset + 8
        offset = first + length_at(data, offset)[0]
        if offset > size:
            raise ValueError(f"it has {size} bytes, and needs at least {offset}")
        strings.append(str(data[first:offset], "utf-8", "replace"))
    return strings, offset


def _value(field: gguf.ReaderField) -> Any:
    return field.parts[-1] if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()


def _tensor(path: Path, found: gguf.ReaderTensor) -> GgufTensor:
    """It refers to the file by its path. Mapped pages would count as memory in use."""
    kind, shape = found.tensor_type.name, tuple(reversed(found.shape.tolist()))
    if kind in _FLOATS:
        rows = Stored(path, int(found.data_offset), shape, np.dtype(_FLOATS[kind]))
    else:
        rows = Stored(path, int(found.data_offset), found.data.shape, found.data.dtype)
    return GgufTensor(found.name, kind, shape, rows)
