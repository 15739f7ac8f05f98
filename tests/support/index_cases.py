"""What the tests of the index operations share: wild inputs, and one way to run them."""

import functools

import chex
import jax
import numpy as np
import pytest

from specjax._backends.gpu import support

LOW, HIGH = np.iinfo(np.int32).min, np.iinfo(np.int32).max
EXTREMES = [LOW, LOW + 1, -1025, -2, -1, 1024, 2**30, HIGH - 1, HIGH]
HURRIED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):  # later versions have only the emitters that are slow to compile
    HURRIED["xla_cpu_use_fusion_emitters"] = False

XLA = pytest.param("xla", marks=pytest.mark.xla)
PALLAS = pytest.param("pallas", marks=pytest.mark.pallas)
SLOW_PALLAS = pytest.param("pallas", marks=pytest.mark.pallas(slow=True))
on_all = pytest.mark.parametrize("implementation", [XLA, "ffi", SLOW_PALLAS])
on_kernels = pytest.mark.parametrize("implementation", ["ffi", SLOW_PALLAS])
# For the one test of each kernel that `make test` can afford to interpret.
always_on_kernels = pytest.mark.parametrize("implementation", ["ffi", PALLAS])


def indices(rng, low, high, *shape, wildness=0.1):
    """int32 values from `low` to below `high`, but for a share of extreme ones."""
    tame = rng.integers(low, high, shape)
    return np.where(rng.random(shape) < wildness, rng.choice(EXTREMES, shape), tame).astype("int32")


def parents(rng, batch, nodes):
    """Bushy and deep trees, with a few wild, forward and cyclic pointers."""
    node = np.arange(nodes)
    healthy = np.where(
        rng.random((batch, nodes)) < 0.4, node - 1, rng.random((batch, nodes)) * node
    )
    wild = indices(rng, -1, nodes + 1, batch, nodes, wildness=0.4)
    return np.where(rng.random((batch, nodes)) < 0.08, wild, healthy).astype("int32")


def traced(function, **static):
    """`function` under `jit`, compiled in a hurry: compiling is nearly all that these tests do."""
    return jax.jit(functools.partial(function, **static), compiler_options=HURRIED)


def assert_equal(actual, expected):
    """Compares leaf by leaf, whatever tuples hold them."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == np.shape(wanted)
        np.testing.assert_array_equal(got, wanted)


def as_lists(result):
    return jax.tree.map(lambda array: array.tolist(), result)


def assert_agree(function, draw, implementation="ffi", *, oracle=None, draws=30, **static):
    """A kernel gives what `xla` does on `draw(rng)`'s arrays, and so does the oracle."""
    xla, kernel = (traced(function, implementation=i, **static) for i in ("xla", implementation))
    for seed in range(draws if support.interpreter() is None else -(-draws // 10)):
        arrays = draw(np.random.default_rng(seed))
        result = kernel(*arrays)
        chex.assert_trees_all_equal(xla(*arrays), result, strict=True)
        if oracle is not None:
            assert_equal(result, oracle(*arrays, **static))


def assert_maps_with_x64(function, draw, implementation="ffi", **static):
    """Under `vmap`, x64 and strict promotion, int64 indices give what int32 ones do singly."""

    def widen(array):
        if array.dtype != np.int32:
            return array
        # Cut to 32 bits, these two would be 1 and 0: fine indices.
        wide = np.where(array == HIGH, 2**32 + 1, array.astype(np.int64))
        return np.where(array == LOW, -(2**32), wide)

    def stack(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    def both(*arrays):
        versions = (functools.partial(function, implementation=i, **static) for i in mapped)
        return [jax.vmap(version)(*arrays) for version in versions]

    *mapped, reference = ("xla", None, "ffi") if implementation == "ffi" else ("pallas", "xla")
    cases = [draw(np.random.default_rng(seed)) for seed in range(2 * len(mapped))]
    single = traced(function, implementation=reference, **static)
    expected = stack([single(*arrays) for arrays in cases])
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        for result in traced(both)(*map(widen, stack(cases))):
            chex.assert_trees_all_equal(jax.device_get(result), expected, strict=True)


def assert_in_place(update, buffer, *arguments):
    """Three updates of a donated buffer in a `while_loop` need no room for a copy of it."""

    def thrice(buffer, *arguments):
        def body(carry):
            return carry[0] + 1, update(carry[1], carry[0], *arguments)

        return jax.lax.while_loop(lambda carry: carry[0] < 3, body, (0, buffer))[1]

    memory = jax.jit(thrice, donate_argnums=0).lower(buffer, *arguments).compile().memory_analysis()
    size = buffer.size * buffer.dtype.itemsize
    assert memory.alias_size_in_bytes == size
    assert memory.temp_size_in_bytes < size // 10
