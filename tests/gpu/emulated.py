"""Runs `implementation="pallas"` as PTX on the emulator, and the XLA around it on the CPU."""

import contextlib
import itertools
from unittest import mock

import jax
import numpy as np
from gpu import ptx
from gpu.offline import compile_offline

from specjax._backends.gpu import launch, support

_real_kernel = launch._kernel
_numbers = itertools.count()


@contextlib.contextmanager
def emulate_pallas():
    with mock.patch.object(launch, "_kernel", _emulated_kernel), support.interpreted("ptx"):
        yield


def _emulated_kernel(program, programs, name, results):
    def real(inputs, updated):
        refs = jax.tree.map(jax.new_ref, updated)
        # With a name of its own, Mosaic assembles it again and its PTX can be told apart.
        fresh = _real_kernel(program, programs, f"{name}_{next(_numbers)}", results)(inputs, refs)
        return fresh, {i: jax.freeze(ref) for i, ref in refs.items()}

    def call(inputs, refs):
        updated = {i: ref[...] for i, ref in refs.items()}
        (kernel,) = compile_offline(real, inputs, updated).kernels
        assert kernel.spilled == 0

        def run(inputs, updated):
            given, kept = (jax.tree.map(np.array, arrays) for arrays in (inputs, updated))
            fresh = jax.tree.map(_uninitialised, results)
            # An array that is updated in place is both an operand and a result.
            arrays = jax.tree.leaves((given, kept, fresh, kept))
            flat = {id(array): array.reshape(-1).view(np.uint8) for array in arrays}
            ptx.run(kernel.dump, programs, [flat[id(array)] for array in arrays])
            return fresh, kept

        fresh, updated = jax.pure_callback(run, (results, updated), inputs, updated)
        for i, ref in refs.items():
            ref[...] = updated[i]
        return fresh

    return call


def _uninitialised(like):
    return np.full((*like.shape, like.dtype.itemsize), 0xA5, np.uint8).view(like.dtype)[..., 0]
