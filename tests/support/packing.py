"""`Linear` straight from arrays, for tests of the kernels."""

import jax
import numpy as np

from specjax._backends import cpu
from specjax._nn.formats import FORMATS, choose_format
from specjax._nn.formats.arena import Arena
from specjax._nn.formats.panels import to_panel_order
from specjax._nn.linear import Linear


def weights_of(matrix, dtype, bias=None, *, packed=True, gated=False):
    columns, inputs = matrix.shape
    name = choose_format(np.dtype(dtype), inputs, "ffi" if packed else "xla")
    stored = FORMATS[name].pack([matrix], np.dtype(dtype), gated, Arena())
    if bias is not None and packed:
        bias = to_panel_order(bias, gated)
    arrays = jax.device_put((stored, bias), cpu.sharding() if packed else None)
    return Linear(*arrays, inputs, columns // 2 if gated else columns, gated, format=name)
