import functools

import jax
import jax.numpy as jnp
import pytest

from specjax import ops
from specjax._backends.gpu import lanes, support
from specjax._backends.gpu.launch import launch
from specjax.testing import interpret_pallas

pytestmark = pytest.mark.skipif(
    support.why_jax_is_unfit() is not None,
    reason=f"pallas cannot run: {support.why_jax_is_unfit()}",
)


@jax.jit
def move(cells, sources, destinations, delays):
    """Program i waits, then adds one to a cell and stores that in another."""

    def body(i, sources, destinations, delays, cells):
        source = lanes.loop(delays[i] + 1, lambda _, __: sources[i], jnp.int32(0))
        cells[destinations[i]] = cells[source] + 1

    return launch(body, 3, (sources, destinations, delays), (cells,))[0]


def run(sources, destinations, delays=(0, 0, 0)):
    with interpret_pallas():
        return move(jnp.arange(6), *map(jnp.array, (sources, destinations, delays))).tolist()


@pytest.mark.parametrize("delays", [(0, 0, 0), (9, 3, 0), (0, 3, 9)])
@pytest.mark.parametrize(
    ("sources", "destinations"),
    [((0, 0, 0), (3, 4, 3)), ((0, 0, 4), (3, 4, 5)), ((0, 5, 0), (3, 4, 5))],
    ids=["two writes", "a read after a write", "a write after a read"],
)
def test_a_race_between_programs_raises(sources, destinations, delays):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        run(sources, destinations, delays)
    # Reads may be shared, a program may write what it read, and the failure has left no trace.
    assert run((0, 0, 5), (3, 4, 5), delays) == [0, 1, 2, 1, 1, 6]


@pytest.mark.parametrize("index", [-1, 6])
def test_an_access_out_of_bounds_raises(index):
    if index < 0 and jax.__version_info__ < (0, 12):
        pytest.skip("this jax's interpreter wraps a negative index around")
    for sources, destinations in [((0, index, 0), (3, 4, 5)), ((0, 0, 0), (3, index, 4))]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)out.of.bounds"):
            run(sources, destinations)


def test_what_was_traced_for_the_interpreter_is_not_reused_outside_it():
    pending = jax.jit(functools.partial(ops.pending_tokens, implementation="pallas"))
    arrays = jnp.array([[4, 5]]), jnp.array([2])

    def for_gpu():
        with support.compiling_only():
            return pending.trace(*arrays).jaxpr.effects

    assert not for_gpu()
    with interpret_pallas():
        assert pending(*arrays).tolist() == [5]
        assert pending.trace(*arrays).jaxpr.effects  # the interpreter's calls to the host
    assert not for_gpu()
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        pending(*arrays)
