"""Each check on a compiled program can fail."""

import jax
import jax.numpy as jnp
import pytest
from gpu.offline import CAPABILITY, compile_offline

from specjax._backends.gpu import lanes
from specjax._backends.gpu.launch import launch
from specjax._util.indexing import ints

CACHE, SLOTS = jax.ShapeDtypeStruct((64, 256), jnp.float32), ints(3)


def carry_a_row(row):
    """A kernel whose loop carries the whole row in registers."""

    def carry(_, row, out):
        turns = row[0]
        out[...] = lanes.loop(turns, lambda i, x: x * x.sum() + i, lanes.load(row))

    return launch(carry, 1, (row,), (ints(len(row)),))


def test_a_kernel_that_spills():
    (lean,) = compile_offline(carry_a_row, ints(8 * 128)).kernels
    assert lean[:2] == ("specjax_carry", CAPABILITY)
    assert 8 <= lean.registers < 64
    assert lean.spilled == 0
    assert compile_offline(carry_a_row, ints(270 * 128)).kernels[-1].spilled > 0


def test_a_select_that_loses_its_sign():
    def blank_the_odd(_, row, out):
        out[...] = jnp.where(lanes.load(row) & 1 == 1, -1, lanes.load(row))

    with pytest.raises(AssertionError, match="keeps the sign"):
        compile_offline(lambda row: launch(blank_the_odd, 1, (row,), (ints(128),)), ints(128))


def test_a_step_that_copies_its_cache():
    def write(cache, slots):
        return cache.at[slots].set(1)

    def write_then_read_the_old(cache, slots):
        new = write(cache, slots)
        return new, cache[new[slots, 0].astype(int)]

    def transpose(cache, slots):
        return write(cache.T.reshape(cache.shape), slots)

    def copies(function, donate=0):
        return compile_offline(function, CACHE, SLOTS, donate=donate).hlo.copies(CACHE)

    assert not copies(write)
    assert copies(write, donate=())
    assert copies(write_then_read_the_old)
    assert copies(transpose)


def test_a_host_callback_or_transfer():
    def transfers(function):
        return compile_offline(function, SLOTS).hlo.host_transfers()

    assert not transfers(lambda slots: slots + 1)
    assert transfers(lambda slots: jax.device_put(slots + 1, jax.memory.Space.Host))
    # A callback needs a real GPU's backend, so a program that has one does not compile here.
    with pytest.raises(RuntimeError, match="Unknown backend"):
        transfers(lambda slots: jax.pure_callback(lambda same: same, SLOTS, slots))


def test_glue_and_each_turn_of_a_loop_count_as_launches():
    def kernel(row):
        return carry_a_row(row)[0]

    def program(row):
        with jax.named_scope("target"):
            row = kernel(row + 1)
        row = kernel(row * 3)
        return jax.lax.while_loop(lambda row: row[0] > 0, kernel, row)

    hlo = compile_offline(program, ints(128)).hlo
    assert len(hlo.launches(turns=0)) == 3  # the product, a kernel and the loop's test
    assert len(hlo.launches(turns=0, everyones=True)) == 5
    assert hlo.launches(turns=4).count("specjax_carry") == 5
