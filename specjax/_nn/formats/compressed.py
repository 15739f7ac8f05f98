"""Lossless compression of bfloat16 panels, to 12.25 bits a weight.

`custom_calls/algorithms/compression.h` has the layout of a group. A matrix is uint8
`[panels, groups, RESERVED_BYTES]`, read as one run of bytes: a header, and then the groups or, if
it begins with 0, uncompressed panels. So new weights never change a shape and never recompile.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._nn.formats import panels
from specjax._nn.formats.arena import Arena

PACKED, PANEL_ORDER, EMBED_KERNEL, DTYPE = True, True, True, np.dtype(jnp.bfloat16)
GROUP_INPUTS = 64
GROUP_BYTES = 64 + 16 * 3 * 64
HEADER = _LINE = 64
RESERVED_BYTES = HEADER + 2 * 32 * GROUP_INPUTS


def pack(parts: Sequence[Any], dtype: np.dtype, gated: bool, arena: Arena) -> np.ndarray:
    count, inputs = -(-sum(map(len, parts)) // panels.PANEL), parts[0].shape[1]
    fill = functools.partial(panels.fill, parts, DTYPE, gated)
    kernel = native.library().specjax_compress
    kernel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
    kernel.restype = ctypes.c_bool

    def compress(first: int, groups: np.ndarray) -> bool:
        fill(first, words := np.empty((len(groups), inputs // 2, panels.PANEL), np.uint32))
        return kernel(words.ctypes.data, groups.ctypes.data, groups.size // GROUP_BYTES)

    groups = count * (inputs // GROUP_INPUTS)
    buffer = arena.reserve(groups * RESERVED_BYTES)
    stored = buffer[HEADER:][: groups * GROUP_BYTES].reshape(count, -1)
    buffer[0] = all(arena.map_chunks(compress, stored))
    if not buffer[0]:  # the weights are too varied to compress
        stored = buffer[HEADER:][: groups * (RESERVED_BYTES - HEADER)]
        arena.map_chunks(fill, stored.view(np.uint32).reshape(count, -1, panels.PANEL))
    arena.use(HEADER + stored.size)  # the next matrix may begin in the unused end of this buffer
    return buffer.reshape(count, -1, RESERVED_BYTES)


def unpack(matrix: np.ndarray, columns: int, inputs: int, gated: bool) -> np.ndarray:
    return panels.unpack(decompress(matrix).view(DTYPE), columns, inputs, gated)


def decompress(matrix: np.ndarray) -> np.ndarray:
    """The bits of the panels, uint16 [panels, inputs / 2, 32, 2]."""
    count, shape = matrix.size // RESERVED_BYTES, (len(matrix), -1, 32, 2)
    header, rest = np.split(matrix.ravel(), [HEADER])
    if not header[0]:
        return rest[: count * (RESERVED_BYTES - HEADER)].view(np.uint16).reshape(shape)
    groups = rest[: count * GROUP_BYTES].reshape(count, GROUP_BYTES)
    pairs = groups[:, 64:].reshape(count, 16, 3, 64)[..., _byte_of(np.arange(64))]
    codes = np.stack([pairs[:, :, 0] & 15, pairs[:, :, 0] >> 4], 2).reshape(count, -1)
    # Unused patches point one past the last weight, so the array gets a spare element.
    high = np.take_along_axis(groups, np.pad(codes, ((0, 0), (0, 1))), 1)
    np.put_along_axis(high, groups[:, 32:64].view(np.uint16), groups[:, 16:32], 1)
    return (high[:, :-1].astype(np.uint16) << 8 | pairs[:, :, 1:].reshape(count, -1)).reshape(shape)


def columns(matrix: jax.Array, index: jax.Array) -> jax.Array:
    lines, count = matrix.reshape(-1, _LINE), matrix.shape[1]
    bits = jnp.where(lines[0, 0], _decode(lines, count, index), _raw(lines, count, index))
    return bits.astype(jnp.uint16).view(jnp.bfloat16)


def _raw(lines: jax.Array, count: int, columns: jax.Array) -> jax.Array:
    panel, column = jnp.divmod(columns[:, None], 32)
    inputs = jnp.arange(count * GROUP_INPUTS, dtype=jnp.int32)[None]
    line = 1 + 2 * (panel * count * 32 + inputs // 2) + column // 16
    byte = 4 * (column % 16) + 2 * (inputs % 2)
    return lines[line, byte + 1].astype(jnp.int32) << 8 | lines[line, byte].astype(jnp.int32)


def _decode(lines: jax.Array, count: int, columns: jax.Array) -> jax.Array:
    size = count * GROUP_BYTES // _LINE
    panel = jax.vmap(lambda first: jax.lax.dynamic_slice_in_dim(lines, first, size))
    groups = panel(1 + columns // 32 * size).reshape(len(columns), count, GROUP_BYTES)

    def at(offsets: jax.Array) -> jax.Array:
        return jnp.take_along_axis(groups, offsets, -1, mode="clip").astype(jnp.int32)

    inputs = jnp.arange(GROUP_INPUTS, dtype=jnp.int32)[None, None]
    step, i = inputs // 2, 2 * (columns[:, None, None] % 32) + inputs % 2
    codes_at = 64 + step // 2 * 192 + _byte_of(i)
    high = at(at(codes_at) >> 4 * (step % 2) & 15)
    header = groups[:, :, None, :64].astype(jnp.int32)
    patched = (header[..., 32::2] | header[..., 33::2] << 8) == (64 * step + i)[..., None]
    patch = jnp.where(patched, header[..., 16:32], -1).max(-1)
    bits = jnp.where(patch >= 0, patch, high) << 8 | at(codes_at + 64 * (1 + step % 2))
    return bits.reshape(len(columns), -1)


def _byte_of(i: Any) -> Any:
    """Where a step keeps its i-th weight."""
    return i % 32 // 8 * 16 + i // 32 * 8 + i % 8
