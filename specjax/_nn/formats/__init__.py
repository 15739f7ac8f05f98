"""Weight formats, one module each. Their CPU kernels: `custom_calls/algorithms/simd/formats/`."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import cpu
from specjax._nn.formats import compressed, panels, plain
from specjax._nn.formats.arena import Arena


class Format(Protocol):
    """What a format's module defines. A matrix has one column for each output."""

    PACKED: bool  # in panels of 32 columns, for the C++ format of the same name
    EMBED_KERNEL: bool  # whether that C++ format has `read_column`
    DTYPE: Any  # what the weights decode to; None if that is the array's own dtype

    def pack(self, parts: Sequence[Any], dtype: np.dtype, gated: bool, arena: Arena) -> np.ndarray:
        """A new array from `parts`, each `[columns, inputs]`. Its shape ignores their values.

        If `gated`, the first half of the columns gate the second. Parts may still be in a file,
        so they can only be sliced on their first axis.
        """

    def unpack(self, matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> np.ndarray:
        """Undoes `pack`, on the host."""

    def columns(self, matrix: jax.Array, index: jax.Array) -> jax.Array:
        """`[C, inputs]` and any padding, for `index` [C] in the stored order. XLA runs this."""


FORMATS: dict[str, Format] = {"plain": plain, "panels": panels, "compressed": compressed}


def choose_format(dtype: np.dtype, inputs: int, implementation: str | None) -> str:
    if implementation != "ffi":
        return "plain"
    compressible = dtype == jnp.bfloat16 and inputs % compressed.GROUP_INPUTS == 0
    # Without AVX-512 a pass is bound by arithmetic, which decompression would add to.
    return "compressed" if compressible and cpu.instruction_set() in cpu.WITH_AVX512 else "panels"
