"""Every kernel becomes machine code, and that code computes what `xla` does."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu import ptx
from gpu.emulated import emulate_pallas
from gpu.offline import CAPABILITY, compile_offline
from support import draw_cases
from support.kernel_cases import blank, kernel_cases

from specjax import ops
from specjax._backends.gpu import lanes
from specjax._backends.gpu.launch import launch
from specjax._util.indexing import ints

SMALL, LARGE = kernel_cases("small"), kernel_cases("large")


def on(implementation, function):
    return functools.partial(function, implementation=implementation)


@pytest.mark.parametrize("name", LARGE)
def test_a_large_call_is_one_kernel_that_does_not_spill(name):
    function, arrays, updates = LARGE[name]
    donate = () if updates is None else updates
    program = compile_offline(on("pallas", function), *arrays, donate=donate)
    assert len(program.hlo.kernel_names()) == 1
    assert not any(kernel.spilled for kernel in program.kernels)
    assert not program.hlo.host_transfers()
    if updates is not None:
        assert not program.hlo.copies(arrays[updates])
    if name.endswith("_kv"):
        assert len(program.hlo.launches()) == 1


@pytest.mark.parametrize("name", SMALL)
def test_the_ptx_of_a_small_call_does_not_spill_and_gives_what_xla_does(name):
    function, arrays, _ = SMALL[name]
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=x.shape).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        for x in arrays
    ]
    expected = jax.jit(on("xla", function))(*arrays)
    with emulate_pallas():
        chex.assert_trees_all_equal(jax.jit(on("pallas", function))(*arrays), expected, strict=True)


@pytest.mark.skipif(CAPABILITY != "8.9", reason="one capability is enough for what is this slow")
def test_the_ptx_of_top_k_and_the_draw_over_several_chunks():
    with emulate_pallas():
        draw_cases.assert_top_k_is_a_stable_sort(4501, 20)
        draw_cases.assert_draws_as_sorting_and_xla_do(4501, 10, 3)


@pytest.mark.skipif(CAPABILITY != "9.0", reason="one capability is enough for what is this slow")
def test_on_xla_the_draw_has_no_loop_and_does_not_sort_the_vocabulary():
    function, arrays, _ = kernel_cases("usual")["draw"]
    logits = blank(np.float32, *arrays[0].shape[:2], 49_157)  # a prime, which no other size holds
    hlo = compile_offline(on("xla", function), logits, *arrays[1:]).hlo
    assert not [each.name for each in hlo.instructions if each.opcode == "while"]
    assert not hlo.sorts_of(logits.shape[-1])


@pytest.mark.skipif(CAPABILITY != "9.0", reason="one capability is enough for what is this slow")
def test_a_sort_of_the_vocabulary_is_found():
    hlo = compile_offline(jax.numpy.sort, blank(np.float32, 2, 3, 49_157)).hlo
    assert hlo.sorts_of(49_157)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float8_e4m3fn", "int8", "bool"])
def test_a_cache_of_other_elements_compiles(dtype):
    index = blank(np.int32, 2)
    commit = on("pallas", functools.partial(ops.commit_kv, axis=2))
    cache = blank(jnp.dtype(dtype), 2, 8, 32, 80)
    program = compile_offline(commit, cache, index, blank(np.int32, 2, 4), index)
    assert not any(kernel.spilled for kernel in program.kernels)


def test_the_emulator_finds_a_race_between_threads_and_a_store_out_of_bounds():
    def rotate(row):
        def rotate_in_place(_, shift, row):
            row[lanes.window(shift[0])] = lanes.load_window(row, 0)

        return launch(rotate_in_place, 1, (jnp.ones(1, int),), (row,))

    (kernel,) = compile_offline(rotate, ints(129)).kernels

    def run(code, shift):
        row = np.arange(129, dtype=np.int32)
        ptx.run(code, 1, [np.int32([shift]).view(np.uint8), *[row.view(np.uint8)] * 2])
        return row.tolist()

    assert run(kernel.dump, 1) == [0, *range(128)]
    with pytest.raises(AssertionError, match="threads race"):
        run(kernel.dump.replace("bar.sync", "// bar.sync"), 1)
    with pytest.raises(AssertionError, match="out of bounds"):
        run(kernel.dump, 2)
