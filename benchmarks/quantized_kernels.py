"""Milliseconds to multiply 1 to 128 tokens by a stack of quantized matrices, on the CPU kernels.

    python benchmarks/quantized_kernels.py [--types Q4_0 Q8_0] [--sets avx2] [--tokens 1 8 128]

The matrices have the shapes of a Llama's layers, and random weights. Each time is the median of
the repeats. GB/s is for the fewest tokens, and the multiply-adds a second are for the most.
"""

import argparse
import functools
import time

import jax
import numpy as np

from specjax._backends import cpu
from specjax._nn.formats import FORMATS, choose_format
from specjax._nn.formats.arena import Arena
from specjax._nn.formats.blocks import BLOCK_TYPES, FLOAT_TYPES, QuantizedRows, row_bytes
from specjax._nn.linear import Linear, linear

DTYPE = np.dtype(np.float32)


@functools.cache
def random_rows(kind: str, rows: int, inputs: int) -> QuantizedRows:
    # Any two such bytes are a small, normal float16.
    some = np.random.default_rng(0).integers(4, 16, (16, row_bytes(kind, inputs)), np.uint8)
    return QuantizedRows(kind, (rows, inputs), np.tile(some, (rows // 16, 1)))


def pack(kind: str, inputs: int, outputs: int, gated: bool, arena: Arena) -> Linear:
    parts = [random_rows(kind, outputs, inputs)] * (1 + gated)
    name = choose_format(DTYPE, inputs, "ffi", [(kind, outputs)] * len(parts))
    matrix = jax.device_put(FORMATS[name].pack(parts, DTYPE, gated, arena))
    return Linear(matrix, None, inputs, outputs, gated, format=name)


@jax.jit
def forward(layers: list[list[Linear]], x: jax.Array, live: jax.Array) -> jax.Array:
    norm = np.ones(x.shape[1], np.float32)
    for qkv, out, gate_up, down in layers:
        queries = linear(x, qkv, live, norm=norm)[:, : out.inputs]
        x = linear(queries, out, live, residual=x)
        x = linear(linear(x, gate_up, live, norm=norm), down, live, residual=x)
    return x


def seconds(layers: list[list[Linear]], tokens: int, repeats: int) -> float:
    rows = max(tokens, 16)  # the kernels skip padding, so small passes share a program
    x = np.random.default_rng(1).standard_normal((rows, layers[0][0].inputs), np.float32)
    arguments = jax.device_put((x, np.arange(rows) < tokens))
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        forward(layers, *arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=sorted(BLOCK_TYPES.keys() - FLOAT_TYPES))
    parser.add_argument("--sets", nargs="+", default=[cpu.instruction_set()])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 6, 8, 12, 16, 128])
    parser.add_argument("--widths", nargs=2, type=int, default=[2048, 8192], help="model and MLP")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    width, mlp = args.widths
    shapes = (
        (width, 3 * width, False),
        (width, width, False),
        (width, mlp, True),
        (mlp, width, False),
    )
    weights = args.layers * width * (4 * width + 3 * mlp)
    print(f"{weights / 1e6:.0f}M weights")
    print(" " * 14, *(f"{count:6}" for count in args.tokens), "  GB/s  G multiply-adds/s")
    for kind in args.types:
        arena = Arena()
        layers = [[pack(kind, *shape, arena) for shape in shapes] for _ in range(args.layers)]
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(layers))
        for name in args.sets:
            with cpu.forced(name):
                times = [seconds(layers, count, args.repeats) for count in args.tokens]
            rates = size / times[0] / 1e9, weights * args.tokens[-1] / times[-1] / 1e9
            cells = *(1e3 * each for each in times), *rates
            print(f"{kind} {name:9}", *(f"{cell:6.1f}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
