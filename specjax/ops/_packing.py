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

from specjax.ops import _squeeze
from specjax.ops._cpu import instruction_set
from specjax.ops._linear import PANEL, Weights
from specjax.ops._squeeze import GROUP_BYTES, GROUP_INPUTS, HEADER, ROOM_BYTES

_HUGE_PAGE = 2 << 20
_FEW = 8  # panels that are turned and squeezed at a time, while they are in the cache
_THREADS = 8
_REGION = 256 << 20


class Packer:
    """Makes `Weights`, packed for the CPU kernel or plain for XLA.

    Packed matrices lie one after another on huge pages, and JAX uses them where they lie. With
    small pages the prefetcher stalls on address translation.
    """

    def __init__(self, dtype: Any, *, packed: bool) -> None:
        self.packed = packed
        self._dtype = np.dtype(dtype)
        self._free = np.empty(0, np.uint8)

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """Where its weights belong. None leaves them uncommitted, like a user's own arrays."""
        if self.packed and jax.default_backend() != "cpu":
            return jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        return None

    def __call__(
        self, matrix: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False
    ) -> Weights:
        """From `[columns, inputs]`. If `gated`, the first half are gates for the second."""
        columns, inputs = matrix.shape
        arrays = self.matrix([matrix], gated), None if bias is None else self.bias(bias, gated)
        laid_out, offsets = jax.device_put(arrays, self.sharding)
        return Weights(laid_out, offsets, inputs, columns // 2 if gated else columns, gated)

    def bias(self, values: np.ndarray, gated: bool) -> np.ndarray:
        values = values.astype(np.float32)
        return _panels(values, gated).ravel() if self.packed else values

    def matrix(self, parts: Sequence[np.ndarray], gated: bool) -> np.ndarray:
        """A new array, from the `[columns, inputs]` that `parts` make one below another.

        Its shape never depends on their values.
        """
        if not self.packed:
            return np.concatenate(parts, dtype=self._dtype, casting="unsafe")
        inputs, per_word = parts[0].shape[1], 4 // self._dtype.itemsize
        panels, steps = -(-sum(map(len, parts)) // PANEL), -(-inputs // per_word)

        def turned(i: int) -> np.ndarray:
            few = _few_panels(parts, gated, i, min(_FEW, panels - i), steps * per_word, self._dtype)
            return few.view(np.uint32).swapaxes(1, 2)

        def keep_whole(room: np.ndarray) -> None:
            words = room.view(np.uint32).reshape(panels, steps, PANEL)
            _each_few(panels, lambda i: np.copyto(words[i : i + _FEW], turned(i)))

        whole = 4 * panels * steps * PANEL
        # With narrower vectors a pass waits for arithmetic, which restoring would add to.
        if per_word == 1 or inputs % GROUP_INPUTS or instruction_set() != "avx512":
            keep_whole(room := self._room(whole))
            self._take(whole)
            return room.view(self._dtype).reshape(panels, steps, PANEL, per_word)

        shape = panels, inputs // GROUP_INPUTS
        room = self._room(math.prod(shape) * ROOM_BYTES)
        groups = room[HEADER:][: math.prod(shape) * GROUP_BYTES].reshape(*shape, GROUP_BYTES)
        fitted = _each_few(panels, lambda i: _squeeze.squeeze(turned(i), groups[i : i + _FEW]))
        room[0] = all(fitted)
        if not room[0]:
            keep_whole(room[HEADER:][:whole])
        # The next matrix may begin in the room that this one has no use for.
        self._take(HEADER + (groups.size if room[0] else whole))
        return room.reshape(*shape, ROOM_BYTES)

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
        matrix = _squeeze.restored(matrix).view(jnp.bfloat16)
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


def _few_panels(
    parts: Sequence[np.ndarray], gated: bool, first: int, count: int, width: int, dtype: np.dtype
) -> np.ndarray:
    """`[count, 32, width]`: the columns of those panels, filled up with zeros."""
    runs, edges = 1 + gated, [0, *itertools.accumulate(map(len, parts))]
    half, run = edges[-1] // runs, PANEL // runs
    few = np.zeros((runs, count * run, width), dtype)
    for rows, origin in zip(few, range(0, edges[-1], half), strict=True):
        start = origin + first * run
        stop = min(start + len(rows), origin + half)
        for part, edge in zip(parts, edges, strict=False):
            low, high = max(start, edge), min(stop, edge + len(part))
            if low < high:
                rows[low - start : high - start, : part.shape[1]] = part[low - edge : high - edge]
    return few.reshape(runs, count, run, width).swapaxes(0, 1).reshape(count, PANEL, width)


def _each_few(panels: int, function: Callable[[int], Any]) -> list[Any]:
    """On all cores: NumPy's copies and the squeezing let go of the interpreter's lock."""
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(function, range(0, panels, _FEW)))
