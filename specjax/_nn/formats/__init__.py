"""Weight formats, one module each. Their CPU kernels: `custom_calls/algorithms/simd/formats/`."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import cpu
from specjax._nn.formats import compressed, panels, plain
from specjax._nn.formats.arena import Arena
from specjax._nn.formats.blocks import FLOAT_TYPES
from specjax._nn.formats.quantized import Quantized


class Format(Protocol):
    """What a format's module defines. A matrix has one column for each output."""

    PACKED: bool  # laid out for `ffi`, whose C++ format is named by the name's first word
    PANEL_ORDER: bool  # whether its columns and bias are ordered as `panels.to_panel_order` says
    EMBED_KERNEL: bool  # whether that C++ format has `read_column`
    DTYPE: Any  # what the weights decode to; None if that is the array's own dtype

    def pack(self, parts: Sequence[Any], dtype: np.dtype, gated: bool, arena: Arena) -> np.ndarray:
        """A new array from `parts`, each `[columns, inputs]`. Its shape ignores their values.

        If `gated`, the first half of the columns gate the second. Parts may still be in a file,
        so they can only be sliced on their first axis.
        """

    def unpack(self, matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> Any:
        """Undoes `pack`, on the host. A slice of the result's rows can be a part again."""

    def columns(self, matrix: jax.Array, index: jax.Array) -> jax.Array:
        """`[C, inputs]` and any padding, for `index` [C] in the stored order. XLA runs this."""


class _Formats(dict[str, Format]):
    def __missing__(self, name: str) -> Format:
        """There is a quantized format for every mixture of parts, which its name lists."""
        return self.setdefault(name, Quantized(name))


FORMATS = _Formats(plain=plain, panels=panels, compressed=compressed)


def choose_format(
    dtype: np.dtype,
    inputs: int,
    implementation: str | None,
    parts: Sequence[tuple[str, int]] = (),
) -> str:
    """The name in `FORMATS` for a matrix with so many `inputs` on each device.

    `parts` has the block type and the rows on each device of every tensor that the matrix fuses,
    as in `[(quantized.type_of(tensor), len(tensor)) for tensor in tensors]`. The format's `pack`
    then takes those tensors: `QuantizedRows`, and float arrays for "F32" and "BF16". A gated
    matrix has two. If none is quantized, they are all converted to `dtype`.
    """
    if any(kind not in FLOAT_TYPES for kind, _ in parts):
        return Quantized.name(parts, dtype, inputs, packed=implementation == "ffi")
    if implementation != "ffi":
        return "plain"
    compressible = dtype == jnp.bfloat16 and inputs % compressed.GROUP_INPUTS == 0
    # Without AVX-512 a pass is bound by arithmetic, which decompression would add to.
    return "compressed" if compressible and cpu.instruction_set() in cpu.WITH_BF16 else "panels"
