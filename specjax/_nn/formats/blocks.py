"""Rows of ggml's quantized blocks, as a GGUF file stores them, and what their bytes mean."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class BlockType(NamedTuple):
    weights: int  # in a block
    size: int  # a block's bytes


BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34),
    "Q4_0": BlockType(32, 18),
    "Q4_1": BlockType(32, 20),
    "Q5_0": BlockType(32, 22),
    "Q5_1": BlockType(32, 24),
    "Q4_K": BlockType(256, 144),
    "Q5_K": BlockType(256, 176),
    "Q6_K": BlockType(256, 210),
    # For the unquantized parts of a fused matrix that also has quantized ones.
    "F32": BlockType(1, 4),
    "BF16": BlockType(1, 2),
}
FLOAT_TYPES = {"F32": np.dtype(np.float32), "BF16": np.dtype(jnp.bfloat16)}


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedRows:
    """A matrix `[rows, inputs]` whose rows are runs of blocks of one of the `BLOCK_TYPES`.

    `blocks` is uint8 `[rows, bytes]`: an array, a memory map, or a `Stored` tensor that is read as
    its rows are sliced. `m[rows]` and `m[rows, a:b]` are `QuantizedRows` too, and `np.asarray(m)`
    is the float32 weights.
    """

    type: str
    shape: tuple[int, int]
    blocks: Any

    def __post_init__(self) -> None:
        expected = self.shape[0], row_bytes(self.type, self.shape[1])
        if tuple(self.blocks.shape) != expected or self.blocks.dtype != np.uint8:
            raise ValueError(
                f"a {self.type} matrix of shape {self.shape} needs uint8 blocks of shape "
                f"{expected}, got {self.blocks.dtype} {self.blocks.shape}"
            )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "QuantizedRows":
        rows, inputs = key if isinstance(key, tuple) else (key, slice(None))
        blocks = self.blocks[rows] if isinstance(rows, slice) else self.blocks[:][rows]
        part = QuantizedRows(self.type, (len(blocks), self.shape[1]), blocks)
        return part if inputs == slice(None) else part.take(np.arange(self.shape[1])[inputs], 1)

    def take(self, picks: np.ndarray, axis: int = 0) -> "QuantizedRows":
        """The rows or inputs `picks`, where -1 gives zeros. Inputs must come in whole blocks."""
        weights, size = BLOCK_TYPES[self.type]
        blocks = self.blocks[:].reshape(len(self), -1, size)
        if axis:
            firsts = picks[::weights, None]
            whole = np.where(firsts < 0, -1, firsts - firsts % weights + np.arange(weights))
            if not np.array_equal(whole.ravel(), picks):
                raise ValueError(
                    f"the {self.shape[1]} inputs of a {self.type} matrix can only be split "
                    f"between its blocks of {weights}, but a part has {len(picks)}"
                )
            picks = firsts[:, 0] // weights
        blocks = blocks.take(picks, axis)
        blocks.swapaxes(0, axis)[picks < 0] = 0
        shape = len(blocks), blocks.shape[1] * weights
        return QuantizedRows(self.type, shape, blocks.reshape(len(blocks), -1))

    def astype(self, dtype: Any) -> np.ndarray:
        blocks = np.ascontiguousarray(self.blocks[:])
        return dequantize(self.type, blocks).astype(dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.astype(dtype or np.float32)


def row_bytes(block_type: str, inputs: int) -> int:
    if block_type not in BLOCK_TYPES:
        raise ValueError(f"the type must be one of {', '.join(BLOCK_TYPES)}, got {block_type}")
    weights, size = BLOCK_TYPES[block_type]
    if inputs % weights:
        raise ValueError(f"{block_type} needs a multiple of {weights} inputs, got {inputs}")
    return inputs // weights * size


def dequantize(block_type: str, rows: Any) -> Any:
    """float32 `[R, inputs]` from uint8 `rows` [R, bytes], in NumPy or in JAX as `rows` is."""
    if block_type in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[block_type]).astype(np.float32)
    xp: Any = np if isinstance(rows, np.ndarray) else jnp
    weights, size = BLOCK_TYPES[block_type]
    blocks = rows.reshape(-1, size)

    def half(at: int) -> Any:
        return blocks[:, at : at + 2].view(np.float16).astype(np.float32)[..., None]

    def fields(start: int, stop: int, run: int, bits: int) -> Any:
        """Each run of bytes gives its lowest fields of so many `bits`, then the next lowest."""
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[None, None, :, None]
        runs = blocks[:, start:stop].reshape(len(blocks), (stop - start) // run, 1, run)
        return (runs >> shifts & (1 << bits) - 1).reshape(len(blocks), weights)

    def groups(codes: Any, count: int) -> Any:
        return codes.reshape(len(blocks), count, weights // count).astype(np.float32)

    if block_type == "Q8_0":
        values = half(0) * groups(blocks[:, 2:].view(np.int8), 1)
    elif block_type == "Q6_K":
        codes = fields(0, 128, 64, 4) | fields(128, 192, 32, 2) << 4
        scales = blocks[:, 192:208].view(np.int8).astype(np.float32)[..., None]
        values = half(208) * scales * (groups(codes, 16) - 32)
    elif block_type in ("Q4_K", "Q5_K"):
        codes = fields(size - 128, size, 32, 4)
        if block_type == "Q5_K":
            codes |= fields(16, 48, 32, 1) << 4
        # Six bits each. The last four scales and minimums keep their top two beside the first four.
        first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
        scales = xp.concatenate([first & 63, rest & 15 | first >> 6 << 4], 1)
        minimums = xp.concatenate([second & 63, rest >> 4 | second >> 6 << 4], 1)
        scales, minimums = (each.astype(np.float32)[..., None] for each in (scales, minimums))
        values = half(0) * scales * groups(codes, 8) - half(2) * minimums
    else:
        codes, zero = fields(size - 16, size, 16, 4), 8
        if block_type in ("Q5_0", "Q5_1"):
            codes, zero = codes | fields(size - 20, size - 16, 1, 1) << 4, 16
        if block_type in ("Q4_1", "Q5_1"):
            values = half(0) * groups(codes, 1) + half(2)
        else:
            values = half(0) * (groups(codes, 1) - zero)
    return values.reshape(len(rows), rows.shape[1] // size * weights)
