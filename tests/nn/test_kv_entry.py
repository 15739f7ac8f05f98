"""Attention over an int8 KV cache, against NumPy."""

import contextlib

import jax
import numpy as np
import pytest
from support.instruction_sets import runnable_sets

from specjax._backends import cpu
from specjax._nn.attention import AttentionMetadata, attention

HEADS, NODES, START, PAGE_SIZE, PAGES = 3, 7, 150, 8, 20


def entries_of(x):
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(127)
    rounded = np.rint(x / np.where(scale > 0, scale, 1)).astype(np.int8)
    return np.concatenate([rounded, scale.view(np.int8)], -1)


def numbers_of(entries):
    return entries[..., :-4] * entries[..., -4:].copy().view(np.float32).astype(float)


@pytest.mark.parametrize("dim", [22, 128])
@pytest.mark.parametrize("kernels", ["xla", *runnable_sets()])
def test_a_chain_attends_to_rounded_keys_and_values(kernels, dim):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(size=(2, PAGES * PAGE_SIZE, 1)).astype(np.float32)
    before = entries_of(rng.standard_normal((2, PAGES * PAGE_SIZE, dim), np.float32) * sizes)
    qkv = rng.standard_normal((2, NODES, HEADS + 2, dim), np.float32)
    qkv[0, 1, HEADS:], qkv[0, -1, -1, 3] = 0, np.inf
    # The second request lacks a page that it sees, and writes nothing.
    table = np.stack([np.arange(PAGES), np.full(PAGES, -1)]).astype(np.int32)
    cos, visible = np.ones((2, NODES, dim // 2), np.float32), np.stack([np.tri(NODES) > 0] * 2)
    metadata = AttentionMetadata(np.int32([START, 9]), visible[..., 0], visible, cos, 0 * cos)
    how = "xla" if kernels == "xla" else "ffi"

    @jax.jit
    def attend(pool, qkv):
        options = {"table": table, "page_size": PAGE_SIZE, "implementation": how}
        return attention(pool, np.int32(0), qkv, metadata, **options)

    with contextlib.nullcontext() if kernels == "xla" else cpu.forced(kernels):
        after, out = jax.device_get(attend(before[None, None, :, None], qkv))

    new = entries_of(qkv[0, :-1, HEADS:].swapaxes(0, 1))
    expected = numbers_of(np.concatenate([before[:, :START], new], 1))
    stored = numbers_of(after[0, 0, :, 0, : START + NODES - 1])
    np.testing.assert_allclose(stored, expected, rtol=1e-6)
    for node in range(NODES - 1):
        keys, values = expected[:, : START + node + 1]
        weights = np.exp(qkv[0, node, :HEADS] @ keys.T / dim**0.5)
        wanted = weights @ values / weights.sum(1, keepdims=True)
        np.testing.assert_allclose(out[0, node], wanted, atol=1e-4)
    assert np.isnan(out[0, -1]).all()
    assert np.isnan(out[1]).all()
