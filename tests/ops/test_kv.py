import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import index_cases as cases

from specjax import ops

# On a GPU the first moves as scalars, and the second as several tiles of vectors.
LAYOUTS = [((6, 9), 1), ((6, 2, 3, 9, 320), -2)]


def naive_write(cache, rows, start, axis):
    result = cache.copy()
    slots, new = np.moveaxis(result, axis, 1), np.moveaxis(rows, axis, 1)
    for b, t in np.ndindex(new.shape[:2]):
        if 0 <= int(start[b]) + t < slots.shape[1]:
            slots[b, start[b] + t] = new[b, t]
    return result


def naive_commit(cache, start, path, count, axis):
    result = cache.copy()
    slots, old = np.moveaxis(result, axis, 1), np.moveaxis(cache, axis, 1)
    for b, j in np.ndindex(path.shape):
        source, slot = int(start[b]) + int(path[b, j]), int(start[b]) + j
        if j < count[b] and path[b, j] >= 0 and {source, slot} <= set(range(old.shape[1])):
            slots[b, slot] = old[b, source]
    return result


def writes(rng, shape=(6, 9), axis=1):
    cache = rng.random(shape, np.float32)
    return cache, -np.take(cache, range(4), axis), cases.indices(rng, -5, 11, 6)


def commits(rng, shape=(6, 9)):
    path = cases.indices(rng, -1, 7, 6, 4)
    path[:3].sort()
    start, count = cases.indices(rng, -2, 7, 2, 6)
    return rng.random(shape, np.float32), start, path, count


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@cases.always_on_kernels
def test_any_write_is_the_naive_one(shape, axis, implementation):
    cases.assert_agree(
        ops.write_kv,
        lambda rng: writes(rng, shape, axis),
        implementation,
        oracle=naive_write,
        axis=axis,
    )


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@cases.always_on_kernels
def test_any_commit_is_the_naive_one(shape, axis, implementation):
    cases.assert_agree(
        ops.commit_kv,
        lambda rng: commits(rng, shape),
        implementation,
        oracle=naive_commit,
        axis=axis,
    )


def write_and_commit(cache, rows, start, path, count, **static):
    return ops.commit_kv(ops.write_kv(cache, rows, start, **static), start, path, count, **static)


@cases.on_all
def test_a_pytree_of_any_dtypes(implementation):
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, np.int8, bool]
    dtypes += [np.complex64] * (implementation != "pallas")
    cache = [np.zeros((1, 8), dtype) for dtype in dtypes]
    rows = [np.array([[1, 2, 3, 4, 5]], dtype) for dtype in [np.float32, *dtypes[1:]]]
    update = cases.traced(write_and_commit, implementation=implementation)
    for leaf, dtype in zip(update(cache, rows, [2], [[0, 2, 4]], [3]), dtypes, strict=True):
        assert leaf.dtype == dtype
        assert leaf.tolist() == np.array([[0, 0, 1, 3, 5, 4, 5, 0]]).astype(dtype).tolist()


@cases.on_all
def test_a_cache_that_is_not_donated_is_left_alone(implementation):
    cache = jnp.array([[0.0, 1, 2]])
    swapped = ops.commit_kv(cache, [0], [[1, 0]], [2], implementation=implementation)
    assert cases.as_lists((cache, swapped)) == ([[0, 1, 2]], [[1, 0, 2]])


def test_elements_narrower_than_a_byte_run_on_xla():
    cache = np.array([[0, 1, 2]], jnp.int4)
    assert ops.commit_kv(cache, [0], [[0, 2]], [2]).tolist() == [[0, 2, 2]]
    with pytest.raises(TypeError, match="whole bytes, got int4"):
        ops.commit_kv(cache, [0], [[0, 2]], [2], implementation="ffi")


@pytest.mark.pallas
@pytest.mark.parametrize(("dtype", "needs"), [(jnp.int4, "whole bytes"), (np.complex64, "real")])
def test_pallas_names_the_elements_that_it_cannot_move(dtype, needs):
    with pytest.raises(TypeError, match=f"'pallas' needs a cache of {needs}"):
        ops.commit_kv(np.zeros((1, 3), dtype), [0], [[0, 2]], [2], implementation="pallas")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_donated_cache_is_updated_in_place(dtype, implementation):
    if implementation == "xla" and dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA scatters bfloat16 through a float32 copy")

    def update(cache, start, rows, path, count):
        start = jnp.full(2, start)
        options = {"axis": 4, "implementation": implementation}
        return write_and_commit(cache, rows, start, path, count, **options)

    cache, rows = (jax.ShapeDtypeStruct((2, 4, 2, 3, slots, 64), dtype) for slots in (1024, 8))
    cases.assert_in_place(update, cache, rows, np.zeros((2, 4), int), np.zeros(2, int))


@cases.on_kernels
def test_vmap_and_x64(implementation):
    cases.assert_maps_with_x64(ops.write_kv, writes, implementation)
    cases.assert_maps_with_x64(ops.commit_kv, commits, implementation)


@pytest.mark.parametrize("layers", [(6,), (1,), (2, 3)])
def test_a_cache_may_be_stacked_over_layers(layers, implementation):
    rng, n = np.random.default_rng(0), len(layers)
    cache, start, path, count = commits(rng, (*layers, 6, 2, 9, 3))
    rows, options = -cache[..., :4, :], {"batch_axis": n, "implementation": implementation}
    got = write_and_commit(cache, rows, start, path, count, axis=n + 2, **options)
    for layer in np.ndindex(layers):
        written = naive_write(cache[layer], rows[layer], start, 2)
        np.testing.assert_array_equal(
            np.array(got)[layer], naive_commit(written, start, path, count, 2)
        )


def test_a_stacked_cache_is_updated_in_place(implementation):
    def update(cache, start, rows, path, count):
        options = {"batch_axis": 1, "axis": 2, "implementation": implementation}
        return write_and_commit(cache, rows, jnp.full(2, start), path, count, **options)

    cache, rows = (jax.ShapeDtypeStruct((8, 2, slots, 3, 64), np.float32) for slots in (1024, 8))
    cases.assert_in_place(update, cache, rows, np.zeros((2, 4), int), np.zeros(2, int))


@pytest.mark.parametrize("implementation", [None, "ffi"])
def test_the_gradient_reaches_the_entries_that_survive(implementation):
    def total(cache, rows):
        moved = write_and_commit(cache, rows, [1], [[0, 2]], [2], implementation=implementation)
        return (moved * np.array([[1, 10, 100, 1000, 10000]], np.float32)).sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))(jnp.ones((1, 5)), jnp.ones((1, 3)))
    assert [x.tolist() for x in gradients] == [[[1, 0, 0, 0, 10000]], [[10, 0, 1100]]]


CACHE = np.zeros((1, 4, 2), np.float32)


@pytest.mark.parametrize(
    ("rows", "start", "axis", "error", "message"),
    [
        (CACHE, [0, 0], 1, ValueError, "cache must have B=2 requests"),
        (CACHE, [0], 0, ValueError, "axis must be the axis of the slots"),
        (CACHE, [0], 3, ValueError, "axis must be from -2 to 2"),
        (CACHE[..., :1], [0], 1, ValueError, r"rows must have shape \[1, T, 2\]"),
        (CACHE.astype(int), [0], 1, TypeError, "rows must hold float32"),
        ([CACHE], [0], 1, ValueError, "rows must have the cache's structure"),
    ],
)
def test_bad_arguments_are_named(rows, start, axis, error, message):
    with pytest.raises(error, match=message):
        ops.write_kv(CACHE, rows, start, axis=axis)
