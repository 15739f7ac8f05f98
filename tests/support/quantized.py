"""Random blocks of every quantized type, and `gguf`'s reading of them."""

import gguf
import jax
import numpy as np

from specjax._nn.formats import FORMATS, choose_format
from specjax._nn.formats.arena import Arena
from specjax._nn.formats.blocks import QuantizedRows
from specjax._nn.formats.quantized import type_of
from specjax._nn.linear import Linear

# Where each type's block has its float16 numbers, which must be finite.
HALVES = {"Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2]}
HALVES |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_rows(rng, kind, rows, inputs):
    """The blocks, and their weights. The first rows have the extreme codes."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(256, size=(rows, inputs // weights, size), dtype=np.uint8)
    blocks[:4] = np.array([0, 255, 128, 127])[:rows, None, None]
    # Weights of about 0.1. Many of the K-quants' scales are subnormal, as in real files.
    unit = {"Q8_0": 1e-3, "Q4_K": 3e-4, "Q5_K": 1e-4, "Q6_K": 5e-5}.get(kind, 1e-2)
    for at in HALVES[kind]:
        scales = rng.normal(0, unit, (*blocks.shape[:2], 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    blocks = blocks.reshape(rows, -1)
    return QuantizedRows(kind, (rows, inputs), blocks), gguf.dequantize(blocks, ggml_type)


def linear_of(parts, implementation, bias=None, gated=False):
    inputs, dtype = parts[0].shape[1], np.dtype(np.float32)
    name = choose_format(dtype, inputs, implementation, [(type_of(p), len(p)) for p in parts])
    arrays = jax.device_put((FORMATS[name].pack(parts, dtype, gated, Arena()), bias))
    return Linear(*arrays, inputs, sum(map(len, parts)) // (1 + gated), gated, format=name)


def hard_inputs(rng, rows, inputs):
    """With the largest sums of each sign, a block of zeros, an outlier, a NaN and an infinity."""
    x = rng.standard_normal((rows, inputs), np.float32)
    x[0], x[1], x[2, :32], x[3, 40] = 1, -1, 0, 30
    x[4, 100], x[5, 7] = np.nan, np.inf
    return x


def as_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    peak = np.maximum(abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    return (np.rint(blocks * (127 / peak)) * (peak.astype(float) / 127)).reshape(x.shape)
