"""The host memory and the threads that matrices are packed with."""

import contextlib
import itertools
import math
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_HUGE_PAGE, _REGION = 2 << 20, 256 << 20
_ALIGNMENT = 64  # JAX copies an array that starts anywhere else
_CHUNK = 8  # panels that are packed at a time, so that they stay in the CPU's cache
_THREADS = min(8, os.cpu_count() or 1)


class Arena:
    """Allocates on huge pages, as small ones stall the prefetcher. JAX uses the arrays in place."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._pool = ThreadPoolExecutor(_THREADS)  # its threads end when it is dropped

    def reserve(self, size: int) -> np.ndarray:
        """The next `size` bytes. The next call returns them again, but for those given to `use`."""
        if size > self._free.size:
            # Pages that are never touched take no memory.
            region = mmap.mmap(-1, max(size, _REGION) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not on every system
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(region, np.uint8)
            self._free = whole[-whole.ctypes.data % _HUGE_PAGE :]
        return self._free[:size]

    def use(self, size: int) -> None:
        self._free = self._free[size:]

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        array = self.reserve(size).view(dtype).reshape(shape)
        self.use(size + -size % _ALIGNMENT)
        return array

    def map_chunks(self, function: Callable[[int, np.ndarray], Any], out: np.ndarray) -> list[Any]:
        """Calls `function(i, out[i : i + 8])` on all cores: reads and copies release the GIL."""
        # Each thread takes one contiguous run, since two that touch a new huge page both clear it.
        runs = [run.tolist() for run in np.array_split(range(0, len(out), _CHUNK), _THREADS)]
        done = self._pool.map(lambda run: [function(i, out[i : i + _CHUNK]) for i in run], runs)
        return list(itertools.chain(*done))


class ScratchArena(Arena):
    """Gives out the same bytes again and again, for matrices that are copied once packed."""

    def use(self, size: int) -> None:
        pass
