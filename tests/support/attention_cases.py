"""Calls of one layer's attention, on which the GPU's kernel must agree with `xla`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._nn.attention import AttentionMetadata, attention


class Case(NamedTuple):
    starts: tuple[int, ...]
    slots: int
    nodes: int = 7
    heads: int = 4
    kv_heads: int = 1
    dim: int = 32
    page_size: int = 0
    window: int | None = None
    dtype: Any = jnp.bfloat16


CASES = {
    # Two splits. The last two requests do not fit.
    "dense": Case((0, 150, 250, -1), 256, kv_heads=2),
    "paged ring": Case((2**31 - 1, 61), 64, page_size=16, window=50),
    "dense ring": Case((3, 1000), 160, window=150, dtype=jnp.float16),
    "paged": Case((133, 40), 192, heads=1, dim=64, page_size=24),
    # Two groups of rows, and a tree mask of several words.
    "prefill": Case((29,), 128, nodes=70, heads=2, dim=256),
}


def attend(case, implementation):
    options = {"page_size": case.page_size, "implementation": implementation}
    return jax.jit(functools.partial(attention, **options))


def random_call(case, seed=0):
    """A cache whose dead slots have NaN keys, and a block with padding and a NaN leaf."""
    rng, batch, nodes = np.random.default_rng(seed), len(case.starts), case.nodes
    start = np.int32(case.starts)
    visible, depths = np.tile(np.eye(nodes, dtype=bool), (batch, 1, 1)), np.zeros((batch, nodes))
    for b, node in np.ndindex(batch, nodes):
        if node:
            parent = rng.choice([n for n in range(max(node - 4, 0), node) if n not in (2, 3)])
            visible[b, node] |= visible[b, parent]
            depths[b, node] = depths[b, parent] + 1
    valid = np.tile(np.arange(nodes) != 3, (batch, 1))
    first = None
    if case.window:
        first = (start[:, None] + depths - (case.window - 1)).astype(np.int32)

    cache = rng.normal(size=(batch, 2, 2, case.kv_heads, case.slots, case.dim)).astype(case.dtype)
    for b, committed in enumerate(case.starts):
        live = np.arange(max(committed - (case.window or case.slots) + 1, 0), committed)
        cache[b, :, 0, :, np.setdiff1d(np.arange(case.slots), live % case.slots)] = np.nan
    table = None
    if case.page_size:
        pages = np.concatenate(cache, 3).reshape(2, 2, case.kv_heads, -1, case.page_size, case.dim)
        table = rng.permutation(pages.shape[3]).astype(np.int32).reshape(batch, -1)
        cache = pages[:, :, :, np.argsort(table.ravel())].reshape(
            1, *cache.shape[1:4], -1, case.dim
        )

    qkv = rng.standard_normal((batch, nodes, case.heads + 2 * case.kv_heads, case.dim), np.float32)
    qkv[:, 2, -case.kv_heads :, 5], qkv[:, 3] = np.inf, np.nan
    angles = rng.standard_normal((batch, nodes, case.dim // 2), np.float32)
    metadata = AttentionMetadata(start, valid, visible, np.cos(angles), np.sin(angles), first)
    return cache, table, qkv, metadata


def assert_same(case, cache, table, qkv, metadata, *, kernels_cache=None):
    """Returns which nodes, of those that are not padding, got a finite result."""

    def run(implementation, cache):
        call = attend(case, implementation)
        after, out = jax.device_get(call(cache, np.int32(1), qkv, metadata, table=table))
        return after.astype(np.float32), np.where(metadata.valid[..., None, None], out, np.nan)

    after, out = run("pallas", cache if kernels_cache is None else kernels_cache)
    expected_after, expected = run("xla", cache)
    if kernels_cache is None:
        np.testing.assert_allclose(after, expected_after, rtol=2**-7, atol=1e-6)
    # Both round the softmax's weights to the cache's dtype, but `xla` normalizes them first.
    np.testing.assert_allclose(out, expected, atol=2 * float(jnp.finfo(case.dtype).eps))
    return np.isfinite(out).all((2, 3))
