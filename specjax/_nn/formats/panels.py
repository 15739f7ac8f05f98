"""Panels of 32 columns: `[columns / 32, inputs / n, 32, n]`, where n elements fill 32 bits.

A panel of a gated matrix holds 16 gates and then their 16 values.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax._nn.formats.arena import Arena

PACKED, PANEL_ORDER, EMBED_KERNEL, DTYPE = True, True, False, None
PANEL = 32


def pack(parts: Sequence[Any], dtype: np.dtype, gated: bool, arena: Arena) -> np.ndarray:
    per_word = 4 // dtype.itemsize
    count, steps = -(-sum(map(len, parts)) // PANEL), -(-parts[0].shape[1] // per_word)
    words = arena.reserve(4 * count * steps * PANEL).view(np.uint32).reshape(count, steps, PANEL)
    arena.map_chunks(functools.partial(fill, parts, dtype, gated), words)
    arena.use(words.nbytes)
    return words.view(dtype).reshape(count, steps, PANEL, per_word)


def unpack(matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> np.ndarray:
    stored = matrix.swapaxes(1, 2).reshape(len(matrix) * PANEL, -1)
    return from_panel_order(stored[:, :inputs], columns, gated)


def columns(matrix: jax.Array, index: jax.Array) -> jax.Array:
    return matrix[index // PANEL, :, index % PANEL].reshape(len(index), -1)


def fill(parts: Sequence[Any], dtype: np.dtype, gated: bool, first: int, words: np.ndarray) -> None:
    """Writes the panels from `first` on into uint32 `words` [count, steps, 32]."""
    runs, steps = np.split(words, 1 + gated, 2), words.shape[1]
    half, width = sum(map(len, parts)) // len(runs), PANEL // len(runs)
    for i, run in enumerate(runs):
        start, count = i * half + first * width, len(words) * width
        rows = _slice(parts, start, min(start + count, (i + 1) * half), dtype)
        lacking = np.subtract((count, steps * 4 // dtype.itemsize), rows.shape)
        rows = np.pad(rows, [(0, size) for size in lacking]) if lacking.any() else rows
        rows = np.ascontiguousarray(rows, dtype)
        run[...] = rows.view(np.uint32).reshape(-1, width, steps).swapaxes(1, 2)


def to_panel_order(bias: np.ndarray, gated: bool) -> np.ndarray:
    """Pads and reorders a vector as the columns of a packed matrix are."""
    runs = 1 + gated
    halves = np.pad(bias.reshape(runs, -1), [(0, 0), (0, -(len(bias) // runs) % (PANEL // runs))])
    return halves.reshape(runs, -1, PANEL // runs).swapaxes(0, 1).ravel()


def from_panel_order(stored: np.ndarray, columns: int, gated: bool) -> np.ndarray:
    """Undoes `to_panel_order`, along the first axis."""
    runs, rest = 1 + gated, stored.shape[1:]
    halves = stored.reshape(-1, runs, PANEL // runs, *rest).swapaxes(0, 1).reshape(runs, -1, *rest)
    return halves[:, : columns // runs].reshape(columns, *rest)


def _slice(parts: Sequence[Any], start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    """`np.concatenate(parts)[start:stop]`, reading only those rows."""
    edges = itertools.accumulate(map(len, parts), initial=0)
    found = [
        part[max(start - edge, 0) : stop - edge]
        for part, edge in zip(parts, edges, strict=False)
        if edge < stop and start < edge + len(part)
    ]
    return np.concatenate(found, dtype=dtype, casting="unsafe") if found[1:] else found[0]
