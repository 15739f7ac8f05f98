"""FP8 and NVFP4 tensors in safetensors, which are multiplied by their scales as they are read."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from specjax._checkpoint.tensor_file import LazyRows, TensorFile

_FP8: dict[str, Any] = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
_SCALES = _FP8 | {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16}
_NVFP4_BLOCK = 16
# Scales for rounding activations or the KV cache, which specjax keeps in a wider type.
_ACTIVATION_SCALES = tuple(
    f".{name}_scale" for name in ("input", "input_global", "activation", "q", "k", "v", "kv")
)
_COMPRESSED_FORMATS = "float-quantized", "nvfp4-pack-quantized", "mixed-precision"


def is_implemented(settings: Any) -> bool:
    """Whether a `quantization_config` is of FP8 or NVFP4, by transformers, ModelOpt or vLLM."""
    if not isinstance(settings, dict):
        return False
    match settings.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            return True
        case "modelopt" | None:  # ModelOpt's earlier releases name no method
            return any(kind in str(settings.get("quant_algo")) for kind in ("FP8", "NVFP4"))
        case "compressed-tensors":
            rotated = settings.get("transform_config")
            return settings.get("format") in _COMPRESSED_FORMATS and not rotated
    return False


def apply_scales(files: dict[str, TensorFile], config: Callable[[], Any]) -> dict[str, Any]:
    """`files` by tensor name, with a `ScaledTensor` for each matrix that has scales, and no scales.

    A scale of another kind stays, and so is refused as unread.
    """
    found: dict[str, Any] = dict(files)
    for name, file in files.items():
        weight = name.removesuffix("_packed")
        if not weight.endswith(".weight") or file.dtype(name) not in (*_FP8, "U8"):
            continue
        scales = [key for key in (f"{weight}_scale", f"{weight}_scale_inv") if key in files]
        overall = [key for key in (f"{weight}_scale_2", f"{weight}_global_scale") if key in files]
        if not scales or (
            file.dtype(name) == "U8" and files[scales[0]].dtype(scales[0]) not in _FP8
        ):
            continue
        for key in (name, *scales[:1], *overall[:1]):
            del found[key]
        found[weight] = ScaledTensor(files, name, scales[0], next(iter(overall), None), config)
    if not any(isinstance(each, ScaledTensor) for each in found.values()):
        return files
    return {name: each for name, each in found.items() if not name.endswith(_ACTIVATION_SCALES)}


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledTensor:
    """`codes`, `scales` and `overall` name tensors. NVFP4 has two codes a byte, low bits first."""

    files: dict[str, TensorFile]
    codes: str
    scales: str
    overall: str | None
    config: Callable[[], Any]  # reads config.json

    def shape(self, name: str) -> tuple[int, ...]:
        *rest, last = self.files[self.codes].shape(self.codes)
        return *rest, last * (2 if self._is_nvfp4 else 1)

    def find(self, name: str, shape: tuple[int, ...]) -> LazyRows:
        """float32 rows."""
        if len(shape) != 2 or shape != self.shape(name):
            raise ValueError(
                f"tensor {name!r} has shape {self.shape(name)}, but the config implies {shape}"
            )
        file, every_byte = self.files[self.codes], np.arange(256, dtype=np.uint8)
        codes = file.find(self.codes, file.shape(self.codes), {file.dtype(self.codes): np.uint8})
        if self._is_nvfp4:
            table = np.stack([every_byte & 15, every_byte >> 4], 1).view(ml_dtypes.float4_e2m1fn)
        else:
            table = every_byte.view(_FP8[file.dtype(self.codes)])
        table, scales = table.astype(np.float32), self._read(self.scales)
        scales = scales.reshape(len(scales), -1)
        height, width = self._block(shape, scales.shape)
        if self.overall is not None:
            # ModelOpt stores a factor, and compressed-tensors a divisor.
            overall = self._read(self.overall).max()
            scales = scales * overall if self.overall.endswith("_2") else scales / overall

        def read(rows: slice) -> np.ndarray:
            own = scales[np.arange(rows.start, rows.stop) // height]
            values = table[codes[rows]].reshape(len(own), shape[1])
            return values * own.repeat(width, 1)[:, : shape[1]]

        return LazyRows(shape[0], read)

    @property
    def _is_nvfp4(self) -> bool:
        return self.files[self.codes].dtype(self.codes) == "U8"

    def _read(self, name: str) -> np.ndarray:
        file = self.files[name]
        return file.find(name, file.shape(name), _SCALES)[:].astype(np.float32)

    def _block(self, shape: tuple[int, ...], counts: tuple[int, ...]) -> tuple[int, ...]:
        """The weights that share a scale. Only a stated block may overhang the matrix's edge."""
        even = tuple(size // max(count, 1) for size, count in zip(shape, counts, strict=True))
        stated = [(1, _NVFP4_BLOCK)] if self._is_nvfp4 else _stated_blocks(self.config())
        for block in stated:
            if counts == tuple(math.ceil(n / side) for n, side in zip(shape, block, strict=True)):
                return block
        if not self._is_nvfp4 and shape == (even[0] * counts[0], even[1] * counts[1]):
            return even
        raise ValueError(f"{self.scales} has shape {counts}, which does not tile a matrix {shape}")


def _stated_blocks(config: Any) -> list[tuple[int, ...]]:
    """Every block size in a config, however deep its writer nests it."""
    if not isinstance(config, dict):
        return []
    sizes = (config.get(key) for key in ("weight_block_size", "block_structure"))
    pairs = [tuple(size) for size in sizes if isinstance(size, list) and len(size) == 2]
    own = [pair for pair in pairs if all(type(side) is int and side > 0 for side in pair)]
    return own + [block for value in config.values() for block in _stated_blocks(value)]
