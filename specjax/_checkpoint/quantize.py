"""Rounds a matrix to ggml's blocks as its rows are read."""

import functools
from typing import Any

import numpy as np

from specjax._checkpoint.tensor_file import LazyRows
from specjax._nn.formats.blocks import QuantizedRows

# For each value of `quantize=`: the type of the output matrix, and that of the others. An error in
# the output matrix goes straight into the logits.
RECIPES = {"q8_0": ("Q8_0", "Q8_0"), "q4_0": ("Q8_0", "Q4_0")}


def check_recipe(quantize: Any) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in RECIPES):
        raise ValueError(f"quantize must be 'q8_0', 'q4_0' or None, got {quantize!r}")


def quantize_rows(tensor: Any, block_type: str) -> QuantizedRows:
    """But for the K-quants, the bytes that llama.cpp gives without an importance matrix."""
    import gguf

    by_gguf = functools.partial(gguf.quantize, qtype=gguf.GGMLQuantizationType[block_type])
    quantize = _K_QUANTS.get(block_type, by_gguf)

    def read(rows: slice) -> np.ndarray:
        weights = tensor[rows].astype(np.float32)
        return quantize(weights).reshape(len(weights), -1)

    return QuantizedRows(block_type, tensor.shape, LazyRows(len(tensor), read))


def _with_minimums(weights: np.ndarray, bits: int) -> np.ndarray:
    """Q4_K or Q5_K: each group of 32 has a scale and a minimum, of six bits."""
    groups, top = weights.reshape(-1, 8, 32), (1 << bits) - 1
    depth = -groups.min(2, keepdims=True, initial=0)
    minimum_unit = (depth.max(1, keepdims=True) / 63).astype(np.float16)
    minimums = _codes(depth, minimum_unit, 0, 63)
    groups = groups + minimum_unit.astype(np.float32) * minimums
    steps = groups.max(2, keepdims=True) / top
    unit = (steps.max(1, keepdims=True) / 63).astype(np.float16)
    scales = _codes(steps, unit, 1, 63)
    codes = _codes(groups, unit.astype(np.float32) * scales, 0, top).view(np.uint8)
    # The last four scales and minimums keep their top two bits beside the first four.
    pairs = np.stack([scales, minimums], 1).view(np.uint8)
    first, last = pairs[:, :, :4], pairs[:, :, 4:]
    six_bits = first | last >> 4 << 6, last[:, 0] & 15 | last[:, 1] << 4
    fifth_bits = [_fields(codes >> 4, 32, 1)] if bits == 5 else []
    return _blocks(unit, minimum_unit, *six_bits, *fifth_bits, _fields(codes & 15, 32, 4))


def _q6_k(weights: np.ndarray) -> np.ndarray:
    """Each group of 16 has a signed scale, so that its largest weight gets the code -32."""
    groups = weights.reshape(-1, 16, 16)
    steps = np.take_along_axis(groups, abs(groups).argmax(2, keepdims=True), 2) / -32
    unit = (abs(steps).max(1, keepdims=True) / 127).astype(np.float16)
    scales = _codes(steps, unit, -128, 127)
    codes = (_codes(groups, unit.astype(np.float32) * scales, -32, 31) + 32).view(np.uint8)
    return _blocks(_fields(codes & 15, 64, 4), _fields(codes >> 4, 32, 2), scales, unit)


def _codes(values: np.ndarray, step: np.ndarray, least: int, most: int) -> np.ndarray:
    """int8. A weight that is not finite makes its block's unit so, whatever its code."""
    with np.errstate(invalid="ignore"):
        return (values / np.where(step == 0, 1, step)).round().clip(least, most).astype(np.int8)


def _fields(codes: np.ndarray, run: int, bits: int) -> np.ndarray:
    """A run of bytes takes `run` codes in its lowest `bits`, then as many in the next lowest."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(codes.reshape(len(codes), -1, len(shifts), run) << shifts, 2)


def _blocks(*fields: np.ndarray) -> np.ndarray:
    return np.hstack([field.reshape(len(field), -1).view(np.uint8) for field in fields])


# The gguf package only reads these. llama.cpp searches for their scales, where these functions
# take each group's range.
_K_QUANTS: dict[str, Any] = {
    "Q4_K": functools.partial(_with_minimums, bits=4),
    "Q5_K": functools.partial(_with_minimums, bits=5),
    "Q6_K": _q6_k,
}
