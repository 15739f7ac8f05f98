"""Reads the `pytorch_model.bin` in which many heads are published, without PyTorch.

It is an uncompressed zip of each tensor's bytes and a pickle that describes them. A pickle can call
any function that it names, so only the functions that make tensors are allowed, as stubs.
"""

import collections
import functools
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from specjax._checkpoint.files import Checkpoint
from specjax._checkpoint.tensor_file import TensorFile

# By the name of a storage's class: the dtype as safetensors spells it, and its bytes.
_STORAGES = {
    "BFloat16Storage": ("BF16", 2),
    "HalfStorage": ("F16", 2),
    "FloatStorage": ("F32", 4),
    "DoubleStorage": ("F64", 8),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "BoolStorage": ("BOOL", 1),
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a name and of an extra field


class HeadCheckpoint(Checkpoint):
    """Where there are no safetensors, it reads `pytorch_model.bin`."""

    @functools.cached_property
    def _locations(self) -> dict[str, TensorFile]:
        has_safetensors = any(map(self.file, ("model.safetensors", "model.safetensors.index.json")))
        if has_safetensors or (path := self.file("pytorch_model.bin")) is None:
            return super()._locations
        file = TorchFile(path)
        return dict.fromkeys(file.names, file)


class TorchFile(TensorFile):
    """Its entries are those that a safetensors header would have."""

    def __init__(self, path: Path) -> None:
        self._path, self._data_start = path, 0
        try:
            with zipfile.ZipFile(path) as archive:
                self._entries = _entries(path, archive)
        except OSError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(
                f"{path} is not a whole, plain dict of tensors from PyTorch 1.6 or later ({error}):"
                " download it again, or save its tensors as model.safetensors"
            ) from None


class _Tensor(NamedTuple):
    storage: tuple[Any, ...]  # "storage", an entry of `_STORAGES`, its key, a device, its length
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {f"torch.{kind}": dtype for kind, dtype in _STORAGES.items()} | {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *fields: _Tensor(*fields[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if (replacement := allowed.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return replacement

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _entries(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    folder = archive.namelist()[0].partition("/")[0]
    with archive.open(f"{folder}/data.pkl") as pickled:
        tensors = _Unpickler(pickled).load()
    entries = {}
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, _Tensor)):
            raise ValueError(f"{name!r} is not a tensor")
        (dtype, size), key = tensor.storage[1:3]
        member = archive.getinfo(f"{folder}/data/{key}")
        first, end = size * tensor.offset, size * (tensor.offset + math.prod(tensor.shape))
        whole = member.compress_type == zipfile.ZIP_STORED and 0 <= first <= end <= member.file_size
        if not (whole and _is_contiguous(tensor)):
            raise ValueError(f"{name!r} is not stored whole, row after row")
        start = _start_of(path, member)
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start + first]}
    return entries


def _is_contiguous(tensor: _Tensor) -> bool:
    axes = enumerate(zip(tensor.shape, tensor.strides, strict=True))
    return all(n == 1 or stride == math.prod(tensor.shape[i + 1 :]) for i, (n, stride) in axes)


def _start_of(path: Path, member: zipfile.ZipInfo) -> int:
    """PyTorch aligns the bytes by padding a member's own header, which the index does not show."""
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + sum(lengths)
