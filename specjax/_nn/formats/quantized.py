"""Matrices of ggml's blocks. Each part of a fused matrix keeps its own type, and its size.

A matrix is one run of bytes: its parts in order, each padded to a multiple of 64 bytes. For `xla`
a part is its rows, as in a GGUF file, and for `ffi` it is their strips. The format's name says the
rest: "strips bfloat16 2048 Q4_K:4096 Q6_K:2048" has 2,048 inputs and two parts.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._nn.formats import strips
from specjax._nn.formats.arena import Arena
from specjax._nn.formats.blocks import FLOAT_TYPES, QuantizedRows, dequantize, row_bytes
from specjax._nn.formats.strips import STRIP

_ALIGNMENT = 64


class Quantized:
    """A `Format`. Its columns, and so its bias, are in the checkpoint's order on `ffi` too."""

    def __init__(self, name: str) -> None:
        layout, dtype, inputs, *parts = name.split()
        self.PACKED = self.EMBED_KERNEL = layout == "strips"
        self.PANEL_ORDER = False
        self.DTYPE = jnp.dtype(dtype)  # `xla` multiplies in it, and caches and draft heads take it
        self.inputs, self._width = int(inputs), STRIP if self.PACKED else 1
        self.parts = [(kind, int(rows)) for kind, rows in (part.split(":") for part in parts)]

    @staticmethod
    def name(parts: Sequence[tuple[str, int]], dtype: np.dtype, inputs: int, packed: bool) -> str:
        listed = " ".join(f"{kind}:{rows}" for kind, rows in parts)
        return f"{'strips' if packed else 'rows'} {dtype.name} {inputs} {listed}"

    @property
    def size(self) -> int:
        return sum(_padded(np.prod(self._shape(*part)).item()) for part in self.parts)

    def pack(self, parts: Sequence[Any], dtype: np.dtype, gated: bool, arena: Arena) -> np.ndarray:
        if gated and [len(part) for part in parts] != [len(parts[0])] * 2:
            raise ValueError("a gated matrix of quantized blocks needs two parts of the same size")
        if self.PACKED:
            matrix = arena.reserve(self.size)
            arena.use(self.size)
        else:
            matrix = np.zeros(self.size, np.uint8)
        for part, (kind, rows, out) in zip(parts, self._split(matrix), strict=True):
            found = type_of(part)
            fits = found == kind or (found in FLOAT_TYPES and kind in FLOAT_TYPES)
            if not fits or tuple(part.shape) != (rows, self.inputs):
                raise ValueError(f"expected {kind} {(rows, self.inputs)}, got {found} {part.shape}")
            if self.PACKED:
                arena.map_chunks(functools.partial(_fill, kind, part), out)
            else:
                out[...] = _bytes(kind, part[:])
        return matrix

    def unpack(self, matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> Any:
        parts = []
        for kind, rows, stored in self._split(matrix):
            blocks = strips.read_rows(kind, stored, np.arange(rows)) if self.PACKED else stored
            parts.append(QuantizedRows(kind, (rows, inputs), blocks))
        return Parts(tuple(parts))

    def columns(self, matrix: jax.Array, index: jax.Array) -> jax.Array:
        """Exact, so float32."""
        found = jnp.zeros((len(index), self.inputs), jnp.float32)
        for kind, rows, stored in self._split(matrix):
            own = index.clip(0, rows - 1)
            blocks = strips.read_rows(kind, stored, own) if self.PACKED else stored[own]
            found = jnp.where((index >= 0)[:, None], dequantize(kind, blocks), found)
            index = index - rows
        return found

    def dense_parts(self, matrix: jax.Array, x: jax.Array) -> Iterator[jax.Array]:
        """Each part as `[columns, inputs]` in `DTYPE`, computed only once `x` has been."""
        # XLA would otherwise be free to dequantize the whole model before a loop or a pass. jax
        # 0.10 drops an `optimization_barrier` too early, so the bytes depend on `x` by a zero.
        first = x[:1, :1].sum()
        zero = ((first > 1) & (first < 0)).astype(jnp.uint8)
        for kind, rows, stored in self._split(matrix):
            stored ^= zero
            if self.PACKED:
                stored = strips.read_rows(kind, stored, jnp.arange(rows, dtype=jnp.int32))
            yield dequantize(kind, stored).astype(self.DTYPE)

    def _shape(self, kind: str, rows: int) -> tuple[int, int]:
        return -(-rows // self._width), self._width * row_bytes(kind, self.inputs)

    def _split(self, matrix: Any) -> Iterator[tuple[str, int, Any]]:
        """Each part's type, its number of rows, and its bytes as rows or strips."""
        start = 0
        for kind, rows in self.parts:
            count, size = self._shape(kind, rows)
            yield kind, rows, matrix[start : start + count * size].reshape(count, size)
            start += _padded(count * size)


@dataclasses.dataclass(frozen=True)
class Parts:
    """An unpacked matrix. A slice of its rows within one part is `QuantizedRows`."""

    parts: tuple[QuantizedRows, ...]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: slice) -> Any:
        start, stop, step = rows.indices(len(self))
        for part in self.parts:
            if start >= 0 and stop <= len(part):
                return part[start:stop:step]
            start, stop = start - len(part), stop - len(part)
        return np.asarray(self)[rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([part.astype(dtype or np.float32) for part in self.parts])


def type_of(part: Any) -> str:
    """The block type that holds a tensor without loss."""
    if isinstance(part, QuantizedRows):
        return part.type
    return "BF16" if part.dtype == jnp.bfloat16 else "F32"


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _bytes(kind: str, rows: Any) -> np.ndarray:
    if kind in FLOAT_TYPES:
        return np.ascontiguousarray(rows.astype(FLOAT_TYPES[kind])).view(np.uint8)
    return rows.blocks


def _fill(kind: str, part: Any, first: int, out: np.ndarray) -> None:
    strips.interleave(kind, _bytes(kind, part[first * STRIP : (first + len(out)) * STRIP]), out)
