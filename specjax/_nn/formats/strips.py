"""Strips: the blocks of 32 columns, interleaved so that a SIMD lane reads one column.

A strip is `[blocks, 32 * block's bytes]`. A block keeps ggml's order of fields, but each float16
and each other 32-bit word comes 32 times in a row, once for each column.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._nn.formats.blocks import BLOCK_TYPES

STRIP = 32
# The bytes of a block that are 16-bit floats.
_HALVES = {"Q8_0": (0, 2), "Q4_0": (0, 2), "Q5_0": (0, 2), "Q6_K": (208, 210), "BF16": (0, 2)}
_HALVES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 4)) | {"F32": (0, 0)}
# Where a block has its word of fifth bits. ggml's bit 4 i + j moves to bit i of byte j, so that
# one shift lines four of them up with their weights.
_FIFTH_BITS = {"Q5_0": 2, "Q5_1": 4}
_MOVED_TO = np.arange(32) % 4 * 8 + np.arange(32) // 4


def interleave(block_type: str, rows: np.ndarray, out: np.ndarray) -> None:
    """Writes uint8 `rows` [at most 32 S, bytes] to the strips `out` [S, 32 * bytes]."""
    if lacking := len(out) * STRIP - len(rows):
        rows = np.pad(rows, [(0, lacking), (0, 0)])
    rows = np.ascontiguousarray(rows)
    if rows.nbytes != out.nbytes or not out.flags.c_contiguous:
        raise ValueError(f"rows of shape {rows.shape} do not fill strips of shape {out.shape}")
    kernel = native.library().specjax_interleave
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 6, None
    block = BLOCK_TYPES[block_type].size, *_HALVES[block_type], _FIFTH_BITS.get(block_type, -1)
    kernel(rows.ctypes.data, out.ctypes.data, len(out), rows.shape[1], *block)


def read_rows(block_type: str, strips: Any, index: Any) -> Any:
    """Undoes `interleave` for the rows `index` [C], in NumPy or in JAX as `strips` is."""
    xp: Any = np if isinstance(strips, np.ndarray) else jnp
    size, fields = BLOCK_TYPES[block_type].size, []
    strips = strips.reshape(len(strips), -1, STRIP * size)
    count = strips.shape[1]
    for start, stop, unit in _runs(block_type):
        run = strips[..., STRIP * start : STRIP * stop].reshape(len(strips), count, -1, STRIP, unit)
        run = run[index // STRIP, :, :, index % STRIP].reshape(len(index), count, stop - start)
        if start == _FIFTH_BITS.get(block_type):
            bits = xp.unpackbits(run[..., :4], axis=-1, bitorder="little")[..., _MOVED_TO]
            fields.append(xp.packbits(bits, axis=-1, bitorder="little"))
            run = run[..., 4:]
        fields.append(run)
    return xp.concatenate(fields, -1).reshape(len(index), count * size)


def _runs(block_type: str) -> Iterator[tuple[int, int, int]]:
    """A block as runs of bytes: start, stop, and the bytes that stay together."""
    start, stop = _HALVES[block_type]
    runs = (0, start, 4), (start, stop, 2), (stop, BLOCK_TYPES[block_type].size, 4)
    return (run for run in runs if run[0] < run[1])
