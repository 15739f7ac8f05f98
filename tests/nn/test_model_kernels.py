"""Matmul, attention and ranking against NumPy, with every set of CPU kernels."""

import contextlib
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.dirty import nan_kinds
from support.instruction_sets import runnable_sets
from support.packing import weights_of

from specjax import ops
from specjax._backends import cpu
from specjax._nn.attention import AttentionMetadata, attention
from specjax._nn.formats import FORMATS, compressed
from specjax._nn.formats.arena import Arena
from specjax._nn.linear import Linear, add_normed, embed, linear
from specjax._sampling.ranking import argmax, top_k

DTYPES = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])


@pytest.fixture(params=["xla", "amx", "avx512", "vnni", "avx2", "portable"])
def kernels(request):
    with contextlib.ExitStack() as stack:
        if request.param != "xla":
            try:
                stack.enter_context(cpu.forced(request.param))
            except ValueError:
                pytest.skip(f"this CPU lacks {request.param}")
            assert cpu.instruction_set() == request.param
        yield "xla" if request.param == "xla" else "ffi"


def rounded(x, dtype):
    return np.asarray(x, np.float32).astype(dtype).astype(np.float64)


def normed(x, scale):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


jit_linear = jax.jit(linear, static_argnames=("epsilon", "gelu", "zero_rest", "implementation"))
jit_attention = jax.jit(
    attention, static_argnames=("page_size", "epsilon", "scale", "implementation")
)


@DTYPES
@pytest.mark.parametrize(
    ("inputs", "outputs", "gated"),
    [(7, 5, False), (301, 70, True), (288, 40, True), (512, 256, False)],
)
def test_linear(kernels, dtype, inputs, outputs, gated):
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    matrix, bias = normal((outputs * (1 + gated), inputs)) / 8, normal(outputs * (1 + gated))
    x, norm, residual = normal((200, inputs)), normal(inputs), normal((200, outputs))
    weights = weights_of(matrix, dtype, bias, gated=gated)
    product = rounded(normed(x, norm), dtype) @ rounded(matrix, dtype).T + bias
    if gated:
        product = product[:, :outputs] / (1 + np.exp(-product[:, :outputs])) * product[:, outputs:]

    def run(live):
        steps = {"norm": norm, "epsilon": 1e-5, "residual": residual, "zero_rest": True}
        return np.asarray(jit_linear(x, weights, live, **steps, implementation=kernels))

    whole = run(np.ones(200, bool))
    # An input within float32's error of a bfloat16 boundary may round the other way.
    np.testing.assert_allclose(
        whole, product + residual, atol=1e-4 if dtype == jnp.float32 else 0.03
    )
    assert np.median(abs(whole - product - residual)) < 1e-5
    for count in (*range(18), 29, 32, 33, 49, 168, 169):
        live = rng.permutation(200) < count
        np.testing.assert_array_equal(run(live), np.where(live[:, None], whole, 0))


def test_gelu_gate_and_added_norm(kernels):
    rng = np.random.default_rng(4)
    x, residual, scale = 4 * rng.standard_normal((3, 3, 21), np.float32)
    x[0, :2] = 1e4, -1e4
    weights = weights_of(np.tile(np.eye(21), (2, 1)), jnp.float32, gated=True)
    out = jit_linear(x, weights, np.ones(3, bool), gelu=True, implementation=kernels)
    gelu = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x.astype(float) ** 3)))
    np.testing.assert_allclose(out, gelu * x, rtol=1e-5, atol=1e-5)

    add = functools.partial(add_normed, epsilon=1e-5, implementation=kernels)
    out = jax.jit(add)(residual, x, scale[0])
    np.testing.assert_allclose(out, residual + normed(x, scale[0]), atol=1e-5)


@pytest.mark.parametrize("varied", [False, True])
def test_compression_is_lossless(varied):
    """Weights that are too varied to compress stay uncompressed, in a buffer of the same shape."""
    rng = np.random.default_rng(3)
    matrix = rng.normal(size=(70, 320)).astype(jnp.bfloat16)
    # Rare exponents, several in one step, and at a group's first and last places.
    matrix[rng.integers(70, size=40), rng.integers(320, size=40)] = 2.0 ** rng.integers(-90, 9, 40)
    matrix[:3, 0], matrix[31, 63], matrix[40, 5] = (1e-20, -1e-25, 1e6), 1e-30, -0.0
    if varied:
        matrix[50, 64:128] = 2.0 ** np.arange(-96, 96, 3)
    arena = Arena()
    first, following = (compressed.pack([m], m.dtype, False, arena) for m in (matrix, -matrix))
    assert first.shape == (3, 5, 4160)
    assert (following.ctypes.data - first.ctypes.data < 0.77 * 96 * 320 * 2) != varied
    assert compressed.unpack(first, 70, 320, False).tobytes() == matrix.tobytes()
    weights = Linear(jnp.asarray(first), None, 320, 70, False, format="compressed")
    assert (
        np.asarray(jax.jit(Linear.columns)(weights, jnp.arange(70))).tobytes() == matrix.tobytes()
    )

    tokens = np.array([*range(70), 69, 0, 0, 3])
    embedded = np.asarray(jax.jit(embed)(weights, tokens))
    assert embedded.tobytes() == matrix[tokens].astype(np.float32).tobytes()

    # Each row picks out one input, so that every weight shows in the result.
    x = np.eye(320, dtype=np.float32)
    for name, count in itertools.product(runnable_sets(), (5, 12, 32, 320)):
        with cpu.forced(name):
            parts = [
                np.asarray(jit_linear(x, weights, np.arange(320) // count == i, zero_rest=True))
                for i in range(-(-320 // count))
            ]
        np.testing.assert_array_equal(sum(parts), matrix.T.astype(np.float32))


@pytest.mark.parametrize("name", ["compressed", "unknown"])
def test_the_kernel_refuses_a_buffer_of_another_format(name, monkeypatch):
    monkeypatch.setitem(FORMATS, "unknown", FORMATS["panels"])
    weights = dataclasses.replace(weights_of(np.ones((32, 64)), jnp.float32), format=name)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"weights\.matches"):
        x = np.ones((1, 64), np.float32)
        jit_linear(x, weights, np.ones(1, bool), implementation="ffi").block_until_ready()


@DTYPES
@pytest.mark.parametrize("packed", [False, True])
def test_embedding_reads_the_matrix_back(dtype, packed):
    matrix = np.random.default_rng(0).normal(size=(45, 7))
    rows = embed(weights_of(matrix, dtype, packed=packed), jnp.array([[44, 0, 33]]))
    np.testing.assert_array_equal(rows[0], matrix[[44, 0, 33]].astype(dtype).astype(np.float32))


@DTYPES
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 64), (3, 3, 22)])
def test_attention_sees_its_ancestors_and_no_nan_elsewhere(kernels, dtype, heads, kv_heads, dim):
    rng = np.random.default_rng(1)
    start, nodes, slots = np.array([0, 37, 45], np.int32), 9, 50  # the last does not fit
    tree = ops.build_tree([[-1, 0, 0, 1, 2, 2, 5, 9, 6]] * 3)
    visible, valid = np.asarray(tree.visible), np.asarray(tree.valid)
    cache = rng.normal(size=(3, 2, 2, kv_heads, slots, dim)).astype(dtype)
    cache[0, :, nan_kinds(kernels)], cache[1, :, nan_kinds(kernels), :, 37:] = np.nan, np.nan
    qkv = rng.standard_normal((3, nodes, heads + 2 * kv_heads, dim), np.float32)
    # Two leaves, of which one has a sound key, and padding.
    qkv[:, 3, heads:], qkv[:, 4, -kv_heads:, 5], qkv[:, 7] = np.nan, np.inf, np.nan
    angles = rng.standard_normal((3, nodes, dim // 2), np.float32)
    norms = {name: rng.standard_normal(dim, np.float32) for name in ("query_norm", "key_norm")}
    metadata = AttentionMetadata(start, valid, visible, np.cos(angles), np.sin(angles))
    after, out = jax.device_get(
        jit_attention(
            cache, np.int32(1), qkv, metadata, **norms, epsilon=1e-5, implementation=kernels
        )
    )

    def with_rope(x, scale):
        low, high = np.split(normed(x, scale), 2, -1)
        point = (low + 1j * high) * np.exp(1j * angles[:, :, None])
        return rounded(np.concatenate([point.real, point.imag], -1), dtype)

    queries, keys, values = np.split(qkv, [heads, heads + kv_heads], 2)
    queries, keys = with_rope(queries, norms["query_norm"]), with_rope(keys, norms["key_norm"])
    for b, t, h in np.ndindex(2, nodes, heads):
        if t in (3, 4, 7):
            continue
        group = h // (heads // kv_heads)
        k, v = (
            np.concatenate(
                [cache[b, 1, i, group, : start[b]].astype(float), new[b, visible[b, t], group]]
            )
            for i, new in enumerate((keys, rounded(values, dtype)))
        )
        weights = np.exp(k @ queries[b, t, h] / dim**0.5)
        tolerance = 1e-5 if dtype == jnp.float32 else 0.02
        np.testing.assert_allclose(out[b, t, h], weights @ v / weights.sum(), atol=tolerance)
    assert np.isnan(out[:2, 3]).all()
    assert not np.isfinite(out[:2, 4]).all(-1).any()
    assert np.isnan(out[2, 0]).all()
    for untouched in (np.s_[2], np.s_[:, 0], np.s_[1, 1, :, :, :37]):
        assert after[untouched].tobytes() == cache[untouched].tobytes()


@pytest.mark.parametrize(("page_size", "dtype"), [(1, jnp.float32), (5, jnp.bfloat16)])
def test_attention_through_a_wild_table_and_around_a_ring(kernels, page_size, dtype):
    rng = np.random.default_rng(5)
    batch, nodes, heads, dim, length = 3, 7, 3, 10, 30
    width, top = length // page_size, np.iinfo(np.int32).max
    pages, finite = batch * width + 2, 0
    for _ in range(40):
        table = rng.permutation(pages)[: batch * width].reshape(batch, width).astype(np.int32)
        table[0] = np.sort(table[0])
        wild = rng.integers(batch, size=2), rng.integers(width, size=2)
        table[wild] = rng.choice([-1, -top - 1, pages, top, top // page_size], 2)
        start = rng.choice([0, 3, 29, 77, 1000, top, -1], batch).astype(np.int32)
        reach = rng.choice([1, 9, 24, 25], (batch, 1))
        first = (start[:, None] - rng.integers(0, reach, (batch, nodes))).astype(np.int32)
        valid = rng.random((batch, nodes)) < 0.8
        visible = (rng.random((batch, nodes, nodes)) < 0.3) | np.eye(nodes, dtype=bool)
        pool = rng.normal(size=(1, 2, 2, 1, pages * page_size, dim)).astype(dtype)
        kind = rng.choice(np.arange(2)[nan_kinds(kernels)])
        pool[0, 1, kind, 0, rng.integers(pages * page_size, size=3), 0] = np.nan
        pool[:, :, nan_kinds(kernels), :, 0] = np.nan  # what a missing page might be mistaken for
        qkv = rounded(rng.normal(size=(batch, nodes, heads + 2, dim)), dtype).astype(np.float32)
        cos = np.ones((batch, nodes, dim // 2), np.float32)
        metadata = AttentionMetadata(start, valid, visible, cos, 0 * cos, first)
        options = {"table": table, "page_size": page_size, "scale": 0.2, "implementation": kernels}
        after, out = jax.device_get(jit_attention(pool, np.int32(1), qkv, metadata, **options))

        for b, committed in enumerate(start.tolist()):
            oldest = first[b].clip(0).tolist()
            if committed < 0 or committed + nodes - min(oldest) > length:
                assert np.isnan(out[b, valid[b]]).all()
                continue
            held = {}
            for slot in range(min(oldest), committed + nodes):
                page = int(table[b, slot % length // page_size])
                held[slot] = np.full((2, dim), np.nan)
                if 0 <= page < pages:
                    held[slot] = pool[0, 1, :, 0, page * page_size + slot % page_size]
                    if slot >= committed and valid[b, slot - committed]:
                        held[slot][...] = qkv[b, slot - committed, heads:]
            for t in np.flatnonzero(valid[b]):
                seen = [*range(oldest[t], committed), *(committed + np.flatnonzero(visible[b, t]))]
                keys, values = np.stack([held[slot].astype(float) for slot in seen], 1)
                weights = np.exp(0.2 * qkv[b, t, :heads] @ keys.T)
                expected = weights @ values / weights.sum(1, keepdims=True)
                if np.isnan(expected).any():
                    assert np.isnan(out[b, t]).any(1).all()
                else:
                    finite += 1
                    tolerance = 1e-5 if dtype == jnp.float32 else 0.02
                    np.testing.assert_allclose(out[b, t], expected, atol=tolerance)
        np.testing.assert_array_equal(after.astype(np.float32), pool.astype(np.float32))
    assert finite > 200


@pytest.mark.parametrize("vocab", [5, 1003])
def test_ranking_with_ties_and_values_that_are_not_finite(kernels, vocab):
    rng = np.random.default_rng(2)
    logits = rng.integers(-40, 1, (40, vocab)) * rng.choice(
        [1.0, -0.0], (40, vocab), p=[0.99, 0.01]
    )
    for row in range(20):
        logits[row, rng.integers(vocab, size=2)] = rng.choice([np.nan, np.inf, -np.inf, 3], 2)
    logits[20], logits[21], logits[22], logits[22, 2] = -np.inf, np.nan, -np.inf, np.inf
    logits, live = logits.astype(np.float32), np.arange(40) != 30

    valid = live & ~np.isnan(logits).any(1) & np.isfinite(logits).any(1)
    best = argmax(jnp.asarray(logits), jnp.asarray(live), implementation=kernels)
    np.testing.assert_array_equal(best, np.where(valid, logits.argmax(1), -1))

    plain = np.where(np.isnan(logits), -np.inf, logits)
    order = np.argsort(-plain, 1, stable=True)[:, :5]
    values, ids = top_k(jnp.asarray(logits), 5, jnp.asarray(live), implementation=kernels)
    np.testing.assert_array_equal(ids, np.where(live[:, None], order, -1))
    np.testing.assert_array_equal(values[live], np.take_along_axis(plain, order, 1)[live])
