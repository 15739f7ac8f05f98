"""A tensor of a GGUF file, and the ways to undo what llama.cpp's converter did to it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from specjax._checkpoint.tensor_file import LazyRows

FLOAT_TYPES = "F32", "F16", "BF16"
BLOCK_TYPES = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"


@dataclasses.dataclass(frozen=True)
class GgufTensor:
    """Nothing is read from the file until `rows` is sliced.

    Attributes:
        name: as the file has it.
        type: ggml's name for it, such as "F16" or "Q4_K".
        shape: in weights, with the outputs first as in safetensors.
        rows: floats of that shape, or uint8 `[outputs, bytes]` for a quantized type.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    rows: Any

    def floats(self) -> np.ndarray:
        """All of it, as float32."""
        if self.type in FLOAT_TYPES:
            return self.rows[:].astype(np.float32)
        import gguf

        return gguf.dequantize(self.rows[:], gguf.GGMLQuantizationType[self.type])

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """For a small tensor, which is read now."""
        values = function(self.floats())
        return dataclasses.replace(self, type="F32", shape=values.shape, rows=values)

    def reorder(self, order: np.ndarray) -> Self:
        """Row `i` of the result is row `order[i]`."""
        self._check_size(0, len(order))
        return dataclasses.replace(self, rows=_pick(self.rows, order))

    def split(self, *sizes: int) -> list[Self]:
        """Consecutive runs of rows, of these sizes."""
        self._check_size(0, sum(sizes))
        runs = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
        return [
            dataclasses.replace(self, shape=(len(r), *self.shape[1:]), rows=_pick(self.rows, r))
            for r in runs
        ]

    def unstack(self, count: int) -> list[Self]:
        """The `count` matrices along the first axis of a tensor that is still as in its file."""
        if len(self.shape) != 3 or self.shape[0] != count:
            raise ValueError(
                f"tensor {self.name!r} has shape {self.shape}, but the metadata implies {count}"
                " matrices"
            )
        shape = self.shape[1:]
        return [dataclasses.replace(self, shape=shape, rows=self.rows.at(i)) for i in range(count)]

    def reorder_inputs(self, order: np.ndarray, width: int) -> Self:
        """Moves runs of `width` inputs: run `i` of the result is run `order[i]`.

        Blocks move whole. Where a run holds only part of a block, the result is Q8_0, whose
        rounding is a small fraction of that of the K-quants, which have such long blocks.
        """
        import gguf

        self._check_size(1, len(order) * width)
        kind = gguf.GGMLQuantizationType[self.type]

        def move(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(len(rows), len(order), -1)[:, order].reshape(rows.shape)

        def requantize(rows: slice) -> np.ndarray:
            values = move(gguf.dequantize(self.rows[rows], kind))
            return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)

        if width % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            moved = LazyRows(self.shape[0], lambda rows: move(self.rows[rows]))
            return dataclasses.replace(self, rows=moved)
        return dataclasses.replace(self, type="Q8_0", rows=LazyRows(self.shape[0], requantize))

    def _check_size(self, axis: int, size: int) -> None:
        if self.shape[axis : axis + 1] != (size,):
            raise ValueError(
                f"tensor {self.name!r} has shape {self.shape}, but the metadata implies"
                f" {size} {'inputs' if axis else 'rows'}"
            )


GgufTensors = dict[str, GgufTensor]


def split_fused(tensors: GgufTensors, fused: str, **sizes: int) -> GgufTensors:
    """Replaces each projection called `fused` by its runs of rows, named and sized as given."""
    result = {name: each for name, each in tensors.items() if f".{fused}." not in name}
    for name in tensors.keys() - result.keys():
        names = (name.replace(f".{fused}.", f".{part}.") for part in sizes)
        result.update(zip(names, tensors[name].split(*sizes.values()), strict=True))
    return result


def subtract_one(tensors: GgufTensors, is_norm: Callable[[str], bool]) -> GgufTensors:
    """Where transformers adds 1 to a norm's weight as it runs, the converter has added it."""
    return tensors | {k: each.map(lambda x: x - 1) for k, each in tensors.items() if is_norm(k)}


def _pick(source: Any, order: np.ndarray) -> LazyRows:
    def read(rows: slice) -> np.ndarray:
        picks = order[rows]
        return source[picks.min() : picks.max() + 1][picks - picks.min()]

    return LazyRows(len(order), read)
