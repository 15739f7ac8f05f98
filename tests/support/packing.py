"""`Linear` straight from arrays, for tests of the kernels."""

import jax

from specjax._nn.linear import Linear
from specjax._nn.packing import Packer


def weights_of(matrix, dtype, bias=None, *, packed=True, gated=False):
    packer, (columns, inputs) = Packer(dtype, packed=packed), matrix.shape
    arrays = packer.matrix([matrix], gated), None if bias is None else packer.bias(bias, gated)
    outputs = columns // 2 if gated else columns
    return Linear(*jax.device_put(arrays, packer.sharding), inputs, outputs, gated)
