"""Runs the GPU kernels on a CPU."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from specjax._backends.gpu import support


@contextlib.contextmanager
def interpret_pallas() -> Iterator[None]:
    """Makes `implementation="pallas"` run on JAX's interpreter, which needs no GPU and is slow.

    An access out of bounds, or a race between two programs of a kernel, raises a
    `jax.errors.JaxRuntimeError` once the result is read, or at the latest as the context ends.
    What `jit` traces inside is not reused outside, nor the reverse. Use it on one thread at a time.
    """
    if reason := support.why_jax_is_unfit():
        raise RuntimeError(f"specjax cannot interpret implementation='pallas': {reason}")
    # JAX has no public name for its GPU interpreter.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    finish = gpu_callbacks.cluster_finished  # type: ignore[attr-defined]

    def finish_program(**arguments: Any) -> Any:
        races = gpu_callbacks.get_races()
        if races.races_found:  # jax 0.11 only prints what it finds
            gpu_callbacks.reset_gpu_interpret_mode_state()
            raise RuntimeError("RACE DETECTED between two programs of a kernel")
        _make_concurrent(races)
        return finish(**arguments)

    try:
        with (
            mock.patch.object(gpu_callbacks, "cluster_finished", finish_program),
            support.interpreted(params.InterpretGPUParams(detect_races=True)),
        ):
            yield
    finally:
        try:
            jax.effects_barrier()
        finally:
            gpu_callbacks.reset_gpu_interpret_mode_state()


class _Concurrent:
    """A clock that is neither before nor after any other."""

    def ordered(self, other: Any) -> bool:
        return False


def _make_concurrent(races: Any) -> None:
    """Marks the accesses of the program that has just ended as unordered with all that follow.

    The interpreter runs programs one after another on the same thread, so its clocks would take
    most of their races for accesses in order.
    """
    for log in itertools.chain(races.reads.values(), races.writes.values()):
        for i in reversed(range(len(log))):
            thread, clock, *access = log[i]
            if isinstance(clock, _Concurrent):
                break
            log[i] = thread, _Concurrent(), *access
