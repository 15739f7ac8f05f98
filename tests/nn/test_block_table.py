"""Page tables against plain Python."""

import functools

import jax
import numpy as np
import pytest

from specjax._nn import block_table

TOP = np.iinfo(np.int32).max


def test_resize_is_first_fit_after_shrinking(implementation):
    rng, pages, width = np.random.default_rng(0), 13, 6
    table, held, refusals = np.full((5, width), -1, np.int32), [[] for _ in range(5)], 0
    for _ in range(200):
        wanted = rng.choice([-TOP, 0, 1, 2, 3, 4, 5, 6, TOP], 5).astype(np.int32)
        table, granted = block_table.resize(table, wanted, pages, implementation)

        wanted = wanted.clip(0, width)
        held = [own[:count] for own, count in zip(held, wanted, strict=True)]
        for own, count in zip(held, wanted, strict=True):
            free = [page for page in range(pages) if not any(page in other for other in held)]
            if count - len(own) <= len(free):
                own += free[: count - len(own)]
        assert table.tolist() == [own + [-1] * (width - len(own)) for own in held]
        assert granted.tolist() == [len(own) == n for own, n in zip(held, wanted, strict=True)]
        refusals += not all(granted.tolist())
    assert 50 < refusals < 200


@pytest.mark.parametrize("page_size", [0, 1, 4], ids=["ring", "page 1", "page 4"])
def test_commit_reads_every_source_before_it_writes(implementation, page_size):
    rng, batch, length = np.random.default_rng(1), 3, 12
    commit = functools.partial(
        block_table.commit, page_size=page_size, implementation=implementation
    )
    commit, moved = jax.jit(commit), 0

    def place(table, b, slot):
        if table is None:
            return np.s_[b, ..., slot % length, :]
        page = int(table[b, slot % length // page_size])
        if 0 <= page < table.size:
            return np.s_[0, ..., page * page_size + slot % page_size, :]
        return None

    for turn in range(100):
        table, shape = None, (batch, 2, 2, 2, length, 3)
        if page_size:
            table = rng.permutation(batch * length // page_size).reshape(batch, -1).astype(np.int32)
            table[0, rng.integers(table.shape[1])] = rng.choice([-1, -TOP, table.size, TOP])
            shape = 1, 2, 2, 2, batch * length, 3
        cache = rng.standard_normal(shape, np.float32)
        start = rng.choice([0, 3, 7, 10, 35, TOP, -1], batch).astype(np.int32)
        path = np.sort(rng.permuted(np.tile(np.arange(7), (batch, 1)), axis=1)[:, :5])
        if turn % 2:
            path = rng.choice([*range(7), -1, length, TOP], path.shape)
        count = rng.choice([-1, 0, 2, 4, 5, TOP], batch).astype(np.int32)

        expected = cache.copy()
        for b, j in np.ndindex(path.shape):
            if start[b] >= 0 and j < count[b] and 0 <= path[b, j] < length:
                source, to = (place(table, b, int(start[b]) + int(at)) for at in (path[b, j], j))
                if source and to:
                    expected[to] = cache[source]
        moved += (expected != cache).any()
        after = commit(cache, table, start, path.astype(np.int32), count)
        np.testing.assert_array_equal(after, expected)
    assert moved > 70
