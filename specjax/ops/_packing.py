"""Lays out a checkpoint's matrices for `linear`, on the host."""

import contextlib
import math
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from specjax.ops._cpu import instruction_set
from specjax.ops._linear import PANEL, Weights
from specjax.ops._squeeze import GROUP_BYTES, GROUP_INPUTS, squeeze

_HUGE_PAGE = 2 << 20
_FEW = 8  # panels that are turned and squeezed at a time, while they are in the cache
_THREADS = 8
_REGION = 256 << 20


class Packer:
    """Makes `Weights`, packed for the CPU kernel or plain for XLA.

    Packed matrices lie one after another on huge pages, and JAX uses them where they lie. With
    small pages the prefetcher stalls on address translation.
    """

    def __init__(self, dtype: np.dtype, *, packed: bool) -> None:
        self._dtype = np.dtype(dtype)
        self._packed = packed
        self._free = np.empty(0, np.uint8)

    def __call__(
        self, matrix: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False
    ) -> Weights:
        """From `[columns, inputs]`. If `gated`, the first half are gates for the second."""
        columns, inputs = matrix.shape
        matrix = matrix.astype(self._dtype, copy=False)
        if self._packed:
            matrix = self._pack(matrix, gated)
            bias = None if bias is None else _panels(bias, gated).ravel()
        on_device = None if bias is None else self.vector(bias)
        return Weights(
            self._put(matrix), on_device, inputs, columns // 2 if gated else columns, gated
        )

    def vector(self, values: np.ndarray) -> jax.Array:
        """A bias or a norm's scale, as float32 beside the matrices."""
        return self._put(values.astype(np.float32))

    def _put(self, array: np.ndarray) -> jax.Array:
        # On a CPU backend the array stays uncommitted, like any other that a user makes.
        elsewhere = self._packed and jax.default_backend() != "cpu"
        return jax.device_put(array, jax.local_devices(backend="cpu")[0] if elsewhere else None)

    def _pack(self, matrix: np.ndarray, gated: bool) -> np.ndarray:
        per_word = 4 // self._dtype.itemsize
        if spare := -matrix.shape[1] % per_word:
            matrix = np.pad(matrix, ((0, 0), (0, spare)))
        words = _panels(np.ascontiguousarray(matrix).view(np.uint32), gated)
        panels, steps = len(words), words.shape[-1]
        words = words.transpose(0, 3, 1, 2)
        # With narrower vectors a pass waits for arithmetic, which restoring would add to.
        if per_word == 2 and matrix.shape[1] % GROUP_INPUTS == 0 and instruction_set() == "avx512":
            squeezed = self._room((panels, 2 * steps // GROUP_INPUTS, GROUP_BYTES), np.uint8)

            def squeeze_few(i: int) -> bool:
                return squeeze(np.ascontiguousarray(words[i : i + _FEW]), squeezed[i : i + _FEW])

            with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
                if all(pool.map(squeeze_few, range(0, panels, _FEW))):
                    return self._taken(squeezed)
        packed = self._taken(self._room(words.shape, np.uint32))
        packed[...] = words
        return packed.view(self._dtype).reshape(panels, steps, PANEL, per_word)

    def _taken(self, room: np.ndarray) -> np.ndarray:
        self._free = self._free[room.nbytes :]
        return room

    def _room(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = np.dtype(dtype).itemsize * math.prod(shape)
        if size > self._free.size:
            # Pages that are never touched take no memory.
            region = mmap.mmap(-1, max(size, _REGION) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not on every system
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(region, np.uint8)
            self._free = whole[-whole.ctypes.data % _HUGE_PAGE :]
        return self._free[:size].view(dtype).reshape(shape)


def _panels(columns: np.ndarray, gated: bool) -> np.ndarray:
    """Splits the first axis into `[panels, runs, 32 / runs]`, where a gated panel has two runs."""
    runs, rest = 1 + gated, columns.shape[1:]
    parts = columns.reshape(runs, -1, *rest)
    if spare := -parts.shape[1] % (PANEL // runs):
        parts = np.pad(parts, [(0, 0), (0, spare)] + [(0, 0)] * len(rest))
    return parts.reshape(runs, -1, PANEL // runs, *rest).swapaxes(0, 1)
