"""The checkpoint's own layout, `[columns, inputs]`, which XLA multiplies as it is."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax._nn.formats.arena import Arena

PACKED, PANEL_ORDER, EMBED_KERNEL, DTYPE = False, False, False, None


def pack(parts: Sequence[Any], dtype: np.dtype, gated: bool, arena: Arena) -> np.ndarray:
    return np.concatenate([part[:] for part in parts], dtype=dtype, casting="unsafe")


def unpack(matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> np.ndarray:
    return matrix


def columns(matrix: jax.Array, index: jax.Array) -> jax.Array:
    return matrix[index]
