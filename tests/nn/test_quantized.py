"""The quantized formats and their kernels, against `gguf.dequantize` and NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.instruction_sets import runnable_sets
from support.quantized import HALVES, as_int8, hard_inputs, linear_of, random_rows

from specjax._backends import cpu
from specjax._nn.formats import FORMATS
from specjax._nn.formats.blocks import QuantizedRows
from specjax._nn.linear import embed, linear

KINDS = pytest.mark.parametrize("kind", list(HALVES))
jit_linear = jax.jit(linear, static_argnames=("epsilon", "zero_rest", "implementation"))


def each_set():
    for name in runnable_sets(("amx", "vnni", "avx2", "neon", "portable")):
        with cpu.forced(name):
            yield name


@KINDS
def test_formats_are_lossless_and_of_the_files_size(kind):
    rows, expected = random_rows(np.random.default_rng(0), kind, 160, 512)
    np.testing.assert_array_equal(np.asarray(rows), expected)
    for implementation in ("xla", "ffi"):
        weights = linear_of([rows, rows[:5]], implementation)
        assert 165 <= weights.matrix.nbytes / rows.blocks.shape[1] <= 192
        unpacked = FORMATS[weights.format].unpack(np.asarray(weights.matrix), 165, 512, False)
        np.testing.assert_array_equal(unpacked[:160].blocks, rows.blocks)
        np.testing.assert_array_equal(np.asarray(unpacked[160:]), expected[:5])
    lookup = jax.jit(embed)
    for _ in each_set():
        found = lookup(weights, np.arange(165))
        np.testing.assert_array_equal(found, np.concatenate([expected, expected[:5]]))


def test_slices_of_rows_and_of_whole_blocks():
    rows, expected = random_rows(np.random.default_rng(1), "Q5_0", 9, 96)
    for key in (np.s_[2:7], np.s_[:, 32:], np.s_[1:, :64], np.array([8, 0, 8])):
        np.testing.assert_array_equal(np.asarray(rows[key]), expected[key])
    np.testing.assert_array_equal(rows.take(np.array([5, -1])), [expected[5], np.zeros(96)])
    padded = rows.take(np.r_[64:96, [-1] * 32], 1)
    np.testing.assert_array_equal(padded, np.pad(expected[:, 64:], [(0, 0), (0, 32)]))
    for inputs in (np.s_[:48], np.s_[16:48]):
        with pytest.raises(ValueError, match="between its blocks of 32"):
            rows[:, inputs]
    with pytest.raises(ValueError, match=r"needs uint8 blocks of shape \(9, 44\)"):
        QuantizedRows("Q5_0", (9, 64), rows.blocks)


@KINDS
def test_a_token_gets_the_same_bits_in_any_pass(kind):
    rng = np.random.default_rng(2)
    rows, matrix = random_rows(rng, kind, 70, 768 if kind.endswith("K") else 544)
    weights, x = linear_of([rows], "ffi"), hard_inputs(rng, 140, rows.shape[1])
    finite = np.isfinite(x).all(1)
    expected = as_int8(x[finite]) @ matrix.T

    def run(live):
        return np.asarray(jit_linear(x, weights, live, zero_rest=True, implementation="ffi"))

    for _ in each_set():
        whole = run(np.ones(140, bool))
        np.testing.assert_allclose(whole[finite], expected, atol=2e-6 * abs(expected).max())
        assert not np.isfinite(whole[~finite]).any()
        for count in (*range(19), 31, 33, 132, 133):
            live = rng.permutation(140) < count
            np.testing.assert_array_equal(run(live), np.where(live[:, None], whole, 0))


@pytest.mark.parametrize(
    "kinds",
    [("Q4_K", "Q6_K"), ("Q8_0", "float32", "Q5_0", "bfloat16", "Q8_0", "Q4_1", "Q5_K", "Q4_0")],
    ids=["gated", "fused"],
)
def test_parts_of_different_types(kinds, implementation):
    rng, gated = np.random.default_rng(3), len(kinds) == 2
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    sizes = [21, 21] if gated else [32, 3, 19, 16, 1, 5, 17, 8]
    pairs = [
        random_rows(rng, kind, size, 256)
        if kind in HALVES
        else [(normal((size, 256)) / 8).astype(jnp.dtype(kind))] * 2
        for kind, size in zip(kinds, sizes, strict=True)
    ]
    bias, norm = normal(sum(sizes)), normal(256)
    weights = linear_of([part for part, _ in pairs], implementation, bias, gated)
    # The norm's factor is exactly 1 / 2, so that NumPy rounds the same inputs.
    x, residual = 2 * np.sign(normal((11, 256))), normal((11, weights.outputs))
    normed = x / 2 * norm
    rounded = as_int8(normed) if implementation == "ffi" else normed
    products = [
        (rounded if kind in HALVES else normed) @ matrix.astype(float).T
        for kind, (_, matrix) in zip(kinds, pairs, strict=True)
    ]
    expected = np.concatenate(products, 1) + bias
    if gated:
        expected = expected[:, :21] / (1 + np.exp(-expected[:, :21])) * expected[:, 21:]
    steps = {"norm": norm, "residual": residual, "implementation": implementation}
    for _ in each_set():
        for live in (np.arange(11) < 3, np.ones(11, bool)):
            out = np.asarray(jit_linear(x, weights, live, **steps))
            np.testing.assert_allclose(out[live], (expected + residual)[live], 1e-4, 1e-4)
    table = np.concatenate([matrix.astype(np.float32) for _, matrix in pairs])
    np.testing.assert_array_equal(
        jax.jit(type(weights).columns)(weights, np.r_[: len(table)]), table
    )


def test_xla_keeps_the_weights_quantized_in_a_loop():
    rows, _ = random_rows(np.random.default_rng(4), "Q4_0", 256, 256)
    layers = [linear_of([rows], "xla") for _ in range(8)]

    def decode(layers, x, count):
        def step(_, x):
            return functools.reduce(lambda x, each: linear(x, each, jnp.ones(2, bool)), layers, x)

        return jax.lax.fori_loop(0, count, step, x)

    compiled = jax.jit(decode).lower(layers, jnp.ones((2, 256)), 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 256 * 256 * 4


@pytest.mark.parametrize(
    "parts", ["Q4_0:96", "Q4_0:16", "Q8_0:64", "Q4_K:64", "Q3_K:64", "Q4_0:63"]
)
def test_the_kernel_refuses_a_buffer_that_its_name_does_not_describe(parts):
    weights = linear_of([random_rows(np.random.default_rng(5), "Q4_0", 64, 64)[0]], "ffi")
    weights = dataclasses.replace(weights, format=f"strips float32 64 {parts}")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"weights\.matches"):
        x = np.ones((1, 64), np.float32)
        jit_linear(x, weights, np.ones(1, bool), implementation="ffi").block_until_ready()
