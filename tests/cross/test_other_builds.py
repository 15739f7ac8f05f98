"""The quantized kernels as Clang builds them, on Arm under qemu, and on emulated AMX.

`make test-cross` builds the programs that these tests run.
"""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.instruction_sets import runnable_sets
from support.quantized import HALVES, as_int8, hard_inputs, linear_of, random_rows

BUILDS = Path(__file__).parents[2] / "build" / "cross"
ARM_BUILDS = "arm-gcc", "arm-clang"
SETS = [(build, name) for build in ARM_BUILDS for name in ("neon", "portable")]
SETS += [("x86-clang", name) for name in ("emulated", "amx", "vnni", "avx2", "portable")]


def drive(build, *arguments, given=b"", cpu="neoverse-n1"):
    emulator = ["qemu-aarch64", "-cpu", cpu] if build in ARM_BUILDS else []
    command = [*emulator, BUILDS / build / "driver", *arguments]
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def multiply(build, name, weights, x, passes, norm=(), residual=()):
    """The matrix's columns, and `[passes, rows, outputs]`, with zeros for the rows left out."""
    if build not in ARM_BUILDS and not runnable_sets(["vnni" if name == "emulated" else name]):
        pytest.skip(f"this CPU cannot run {name}")
    bias = () if weights.bias is None else weights.bias
    arrays = [np.int64([weights.inputs, weights.outputs, weights.gated]), weights.matrix]
    arrays += [*map(np.float32, (x, norm, bias, residual)), *map(np.int32, passes)]
    given = b"".join(np.int64(each.nbytes).tobytes() + each.tobytes() for each in arrays)
    out = np.frombuffer(drive(build, name, weights.format, given=given), np.float32)
    columns, results = np.split(out, [-len(passes) * len(x) * weights.outputs])
    return columns.reshape(-1, weights.inputs), results.reshape(len(passes), len(x), -1)


@pytest.mark.parametrize("build", ARM_BUILDS)
def test_arm_takes_dot_products_only_where_it_has_them(build):
    assert drive(build) == b"neon"
    assert drive(build, cpu="cortex-a72") == b"portable"


@pytest.mark.parametrize(("build", "name"), SETS)
@pytest.mark.parametrize("kind", list(HALVES))
def test_a_token_gets_the_same_bits_in_any_pass(kind, build, name):
    rng = np.random.default_rng(0)
    rows, matrix = random_rows(rng, kind, 38, 768 if kind.endswith("K") else 544)
    weights, x = linear_of([rows], "ffi"), hard_inputs(rng, 140, rows.shape[1])
    passes = [rng.permutation(140)[:count] for count in (140, *range(1, 19), 31, 33, 49)]
    columns, results = multiply(build, name, weights, x, passes)
    np.testing.assert_array_equal(columns, matrix)
    finite = np.isfinite(x).all(1)
    expected = as_int8(x[finite]) @ matrix.T
    np.testing.assert_allclose(results[0, finite], expected, atol=2e-6 * abs(expected).max())
    assert not np.isfinite(results[0, ~finite]).any()
    for live, result in zip(passes, results, strict=True):
        np.testing.assert_array_equal(result[live], results[0, live])


@pytest.mark.parametrize(("build", "name"), SETS)
def test_norm_bias_gate_and_residual(build, name):
    rng = np.random.default_rng(1)
    (rows, gates), values = random_rows(rng, "Q4_K", 37, 256), rng.normal(0, 0.1, (37, 256))
    bias, norm, residual = (rng.standard_normal(size, np.float32) for size in (74, 256, (11, 37)))
    weights = linear_of([rows, values.astype(np.float32)], "ffi", bias, gated=True)
    # The norm's factor is exactly 1 / 2, so that NumPy rounds the same inputs.
    x = rng.choice(np.float32([-2, 2]), (11, 256))
    gate, value = as_int8(x / 2 * norm) @ gates.T + bias[:37], x / 2 * norm @ values.T + bias[37:]
    _, (result,) = multiply(build, name, weights, x, [np.arange(11)], norm, residual)
    np.testing.assert_allclose(result, gate / (1 + np.exp(-gate)) * value + residual, 1e-4, 1e-4)
