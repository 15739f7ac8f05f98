"""Lays out a checkpoint's matrices for `linear`, on the host."""

import contextlib
import itertools
import math
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.cpu import WITH_AVX512, instruction_set
from specjax._nn import compression
from specjax._nn.compression import GROUP_BYTES, GROUP_INPUTS, HEADER, ROOM_BYTES
from specjax._nn.linear import PANEL

_HUGE_PAGE = 2 << 20
_FEW = 8  # panels that are turned and squeezed at a time, while they are in the cache
_THREADS = min(8, os.cpu_count() or 1)
_REGION = 256 << 20


class Packer:
    """Makes the arrays of `Linear`, packed for the CPU kernel or plain for XLA.

    Packed matrices lie one after another on huge pages, and JAX uses them where they lie. With
    small pages the prefetcher stalls on address translation.
    """

    def __init__(self, dtype: Any, *, packed: bool) -> None:
        self.packed = packed
        self._dtype = np.dtype(dtype)
        self._free = np.empty(0, np.uint8)
        self._pool = ThreadPoolExecutor(_THREADS)  # its threads end when it is dropped

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """Where its weights belong. None leaves them uncommitted, like a user's own arrays."""
        if self.packed and jax.default_backend() != "cpu":
            return jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        return None

    def bias(self, values: np.ndarray, gated: bool) -> np.ndarray:
        values = values.astype(np.float32)
        return _panels(values, gated).ravel() if self.packed else values

    def matrix(self, parts: Sequence[Any], gated: bool) -> np.ndarray:
        """A new array, from the `[columns, inputs]` that `parts` make one below another.

        If `gated`, the first half are gates for the second. Parts are only ever sliced by rows, so
        they may still be in a file. The result's shape never depends on their values.
        """
        columns, inputs = sum(map(len, parts)), parts[0].shape[1]
        if not self.packed:
            return np.concatenate([part[:] for part in parts], dtype=self._dtype, casting="unsafe")
        per_word = 4 // self._dtype.itemsize
        panels, steps = -(-columns // PANEL), -(-inputs // per_word)

        def turn(first: int, words: np.ndarray) -> np.ndarray:
            """Fills `words` [count, steps, 32] with the panels from `first` on."""
            runs = np.split(words, 1 + gated, 2)
            half, width = columns // len(runs), PANEL // len(runs)
            for i, run in enumerate(runs):
                start, count = i * half + first * width, len(words) * width
                rows = _rows(parts, start, min(start + count, (i + 1) * half), self._dtype)
                rows = _filled(rows, (count, steps * per_word), self._dtype)
                run[...] = rows.view(np.uint32).reshape(-1, width, steps).swapaxes(1, 2)
            return words

        def keep_whole(room: np.ndarray) -> None:
            words = room.view(np.uint32).reshape(panels, steps, PANEL)
            self._each_few(panels, lambda i: turn(i, words[i : i + _FEW]))

        def squeeze(i: int) -> bool:
            into = groups[i : i + _FEW]
            return compression.squeeze(
                turn(i, np.empty((len(into), steps, PANEL), np.uint32)), into
            )

        whole = 4 * panels * steps * PANEL
        # With narrower vectors a pass waits for arithmetic, which restoring would add to.
        if per_word == 1 or inputs % GROUP_INPUTS or instruction_set() not in WITH_AVX512:
            keep_whole(room := self._room(whole))
            self._take(whole)
            return room.view(self._dtype).reshape(panels, steps, PANEL, per_word)

        shape = panels, inputs // GROUP_INPUTS
        room = self._room(math.prod(shape) * ROOM_BYTES)
        groups = room[HEADER:][: math.prod(shape) * GROUP_BYTES].reshape(*shape, GROUP_BYTES)
        room[0] = all(self._each_few(panels, squeeze))
        if not room[0]:
            keep_whole(room[HEADER:][:whole])
        # The next matrix may begin in the room that this one has no use for.
        self._take(HEADER + (groups.size if room[0] else whole))
        return room.reshape(*shape, ROOM_BYTES)

    def _each_few(self, panels: int, function: Callable[[int], Any]) -> list[Any]:
        """On all cores: reading, NumPy's copies and squeezing let go of the interpreter's lock."""
        # Each takes one stretch, since two threads that touch a new huge page both clear it.
        stretches = np.array_split(range(0, panels, _FEW), _THREADS)
        done = self._pool.map(lambda stretch: [function(int(i)) for i in stretch], stretches)
        return list(itertools.chain(*done))

    def _take(self, size: int) -> None:
        self._free = self._free[size:]

    def _room(self, size: int) -> np.ndarray:
        if size > self._free.size:
            # Pages that are never touched take no memory.
            region = mmap.mmap(-1, max(size, _REGION) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not on every system
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(region, np.uint8)
            self._free = whole[-whole.ctypes.data % _HUGE_PAGE :]
        return self._free[:size]


def unpacked(matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> np.ndarray:
    """The `[columns, inputs]` that `Packer.matrix` was given, rounded."""
    if matrix.ndim == 2:
        return matrix
    if matrix.ndim == 3:
        matrix = compression.restored(matrix).view(jnp.bfloat16)
    rows = matrix.swapaxes(1, 2).reshape(len(matrix) * PANEL, -1)
    return from_panels(rows[:, :inputs], columns, gated)


def from_panels(rows: np.ndarray, columns: int, gated: bool) -> np.ndarray:
    """Undoes `_panels`, given its first three axes as one."""
    runs, rest = 1 + gated, rows.shape[1:]
    halves = rows.reshape(-1, runs, PANEL // runs, *rest).swapaxes(0, 1).reshape(runs, -1, *rest)
    return halves[:, : columns // runs].reshape(columns, *rest)


def _panels(columns: np.ndarray, gated: bool) -> np.ndarray:
    """Splits a vector into `[panels, runs, 32 / runs]`, where a gated panel has two runs."""
    runs = 1 + gated
    halves = columns.reshape(runs, -1)
    halves = np.pad(halves, [(0, 0), (0, -halves.shape[1] % (PANEL // runs))])
    return halves.reshape(runs, -1, PANEL // runs).swapaxes(0, 1)


def _rows(parts: Sequence[Any], start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    """Those rows of the parts, laid one below another."""
    edges = itertools.accumulate(map(len, parts), initial=0)
    found = [
        part[max(start - edge, 0) : stop - edge]
        for part, edge in zip(parts, edges, strict=False)
        if edge < stop and start < edge + len(part)
    ]
    return np.concatenate(found, dtype=dtype, casting="unsafe") if found[1:] else found[0]


def _filled(rows: np.ndarray, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    if rows.shape != shape:
        rows = np.pad(rows, [(0, size - own) for size, own in zip(shape, rows.shape, strict=True)])
    return np.ascontiguousarray(rows, dtype)
