import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import RowPool

LIKE = {"anchor": np.zeros(2, np.float32), "count": np.int32(0)}


def value(n):
    return {"anchor": np.full(2, n + 0.5, np.float32), "count": np.int32(n)}


class PoolTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_acts_like_two_dictionaries(self):
        names = "bind", "unbind", "set", "has", "get", "get_many"
        bind, unbind, set_, has, get, get_many = (self.variant(getattr(RowPool, n)) for n in names)
        pool, rows, values, random = RowPool.create(3, LIKE), {}, {}, np.random.default_rng(0)
        was_full = False
        for n in range(1, 80):
            id, action = int(random.integers(5)) * 1000, random.choice(["bind", "set", "unbind"])
            if action == "bind":
                pool, row = bind(pool, id)
                if id not in rows and len(rows) < 3:
                    rows[id] = min({0, 1, 2} - set(rows.values()))
                    assert not np.any(pool.data["anchor"][rows[id]])
                was_full |= id not in rows
                assert row == rows.get(id, -1)
            elif action == "set":
                pool, written = set_(pool, id, value(n))
                assert written == (id in rows)
                values |= {id: value(n)} if id in rows else {}
            elif n % 2:
                pool = unbind(pool, id)
                rows.pop(id, None), values.pop(id, None)
            assert has(pool, id) == (id in values)
            chex.assert_trees_all_equal(get(pool, id), (values.get(id, LIKE), id in values))
            ids = np.array([4000, 0, 1000, 0, 2000, 3000])
            got, found = get_many(pool, ids)
            assert found.tolist() == [i in values for i in ids]
            assert got["count"].tolist() == [values.get(i, LIKE)["count"] for i in ids]
        assert was_full


def test_a_traced_id_out_of_range_is_never_bound():
    pool, _ = jax.jit(RowPool.bind)(RowPool.create(3, LIKE), 7)
    for id in (-1, -5, 2**31 - 1):
        after, row = jax.jit(RowPool.bind)(pool, id)
        after, written = jax.jit(RowPool.set)(after, id, value(1))
        assert (row, written) == (-1, False)
        chex.assert_trees_all_equal(jax.jit(RowPool.unbind)(after, id), pool)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda pool: pool.bind(-1), ValueError, "id must be from 0 to 2147483646, got -1"),
        (lambda pool: pool.bind(2**40), ValueError, "id must be from 0"),
        (lambda pool: pool.bind("a"), TypeError, "id must hold integers"),
        (lambda pool: pool.get([1]), ValueError, r"id must have shape \[\]"),
        (lambda pool: pool.set(0, {"count": 1}), TypeError, "value must be a"),
        (lambda pool: pool.set(0, LIKE | {"anchor": 1.0}), ValueError, r"'anchor'\] must have"),
        (lambda pool: pool.set(0, LIKE | {"count": jnp.float32(1.5)}), TypeError, "must fit"),
        (lambda pool: RowPool.create(0), ValueError, "rows must be from 1"),
    ],
)
def test_bad_arguments_are_named(use, error, message):
    with pytest.raises(error, match=message):
        use(RowPool.create(3, LIKE))
