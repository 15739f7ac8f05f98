"""A built-in model's `Cost` on a CPU where none was measured, by its kernels and weights' format.

Nodes are nearly free until arithmetic takes longer than reading the weights. The tables are rounded
from `specjax tune` on SmolLM2, and from timings of the matmuls alone where noted.
"""

import jax.numpy as jnp
import numpy as np

from specjax._state.cost import Cost

_PORTABLE = Cost((1, 2, 4, 8), (1.0, 1.5, 2.8, 5.2))
_FLOATS = {
    "amx": Cost((1, 8, 16, 20, 32, 64), (1.0, 1.13, 1.27, 1.55, 1.75, 3.4)),
    "avx512": Cost((1, 8, 12, 16, 24, 32, 64), (1.0, 1.11, 1.24, 1.46, 2.0, 2.6, 5.0)),
    "vnni": Cost((1, 4, 8, 12, 16, 28), (1.0, 1.1, 1.27, 1.52, 1.8, 3.5)),
    "avx2": Cost((1, 4, 6, 8, 12, 32), (1.0, 1.05, 1.2, 1.5, 1.9, 5.2)),
}
# 4-bit and 8-bit weights have nearly the same ratios. Past 8 nodes the weights are unpacked first.
_VNNI = Cost((1, 4, 8, 9, 16, 28), (1.0, 1.13, 1.33, 1.5, 2.0, 3.1))
_AVX2 = Cost((1, 4, 6, 8, 16), (1.0, 1.18, 1.55, 2.05, 3.5))
_QUANTIZED = {
    "amx": _VNNI,  # not measured: up to 8 nodes, it runs VNNI's code
    "avx512": Cost((1, 4, 6, 8, 16), (1.0, 1.15, 1.3, 1.55, 2.6)),  # from a matmul on Zen 4
    "vnni": _VNNI,
    "avx2": _AVX2,
    "neon": _AVX2,  # not measured
}


def default_cost(instruction_set: str, dtype: np.dtype, quantized: bool) -> Cost:
    if quantized:
        return _QUANTIZED.get(instruction_set, _PORTABLE)
    if instruction_set == "amx" and dtype != jnp.bfloat16:  # AMX multiplies no other float
        instruction_set = "avx512"
    return _FLOATS.get(instruction_set, _PORTABLE)
