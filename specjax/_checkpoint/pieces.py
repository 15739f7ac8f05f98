"""Copies between a checkpoint's tensors and the arrays that fuse and shard them, on the device."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from specjax._sharding.mesh import resharder
from specjax._sharding.shard_spec import ShardSpec


class Piece(NamedTuple):
    """A slice of a tensor that a model's array holds in one piece, and where it starts in each."""

    shape: tuple[int, ...]
    in_tensor: tuple[int, ...]
    in_array: tuple[int, ...]


Placement = dict[str, tuple[Piece, ...]]  # for one array, by the name of each tensor in it


def pieces_of(specs: Sequence[ShardSpec], shard: int, first_row: int) -> Iterator[Piece]:
    """A shard's part of a tensor with one of `specs` for each axis, held from `first_row` on."""
    for runs in itertools.product(*(_runs(spec.picks[shard % spec.shards]) for spec in specs)):
        shape, in_tensor, (row, *rest) = zip(*runs, strict=True)
        yield Piece(shape, in_tensor, (first_row + row, *rest))


def update_array(old: jax.Array, placement: Placement, tensors: Any, offset: float) -> jax.Array:
    """`old` with those of its tensors that are in `tensors`, plus `offset`, in a new buffer."""
    names = [name for name in placement if name in tensors]
    if not names:
        return old
    kept = None if len(names) == len(placement) else _gather(old)
    sources = [jax.device_put(_gather(tensors[name]), _replicated(old)) for name in names]
    pieces = tuple(placement[name] for name in names)
    with _own_mesh(old):
        new = _copy(kept, sources, pieces, old.shape, old.dtype, offset, add=False)
    return place_like(new, old, old.sharding)


def read_tensor(
    array: jax.Array,
    pieces: tuple[Piece, ...],
    shape: tuple[int, ...],
    offset: float,
    *,
    add: bool,
    into: jax.Array | None,
) -> jax.Array:
    """The tensor that `array` holds, less `offset`, whole on each of its devices.

    Args:
        add: whether to sum the pieces that overlap, which otherwise are taken to be equal.
        into: what was read of the same tensor from another array.
    """
    back = tuple(Piece(piece.shape, piece.in_array, piece.in_tensor) for piece in pieces)
    into = None if into is None else _gather(into)
    with _own_mesh(array):
        return _copy(into, [_gather(array)], (back,), shape, array.dtype, -offset, add=add)


def place_like(array: jax.Array, like: jax.Array, sharding: Sharding) -> jax.Array:
    """Committed to its devices only if `like` is, since that is part of a program's signature."""
    array = _reshard(array, sharding)
    if like.committed:
        return array
    # JAX has no function that undoes a commitment without a trip through the host.
    return type(array)(jax.typeof(array), sharding, [array], committed=False)  # type: ignore[call-arg]


def can_reach(tensor: Any, array: jax.Array) -> bool:
    """Whether `tensor` is on devices from which JAX can send it straight to those of `array`."""
    if not isinstance(tensor, jax.Array):
        return False
    local = tensor.is_fully_addressable and array.is_fully_addressable
    return local or tensor.sharding.device_set == array.sharding.device_set


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), static_argnames="add")
def _copy(
    into: jax.Array | None,
    sources: list[jax.Array],
    pieces: tuple[tuple[Piece, ...], ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: float,
    *,
    add: bool,
) -> jax.Array:
    """It knows no names, so all of a model's layers share one program."""
    into = jnp.zeros(shape, dtype) if into is None else into
    for source, own in zip(sources, pieces, strict=True):
        source = source.astype(dtype) + offset if offset else source.astype(dtype)
        for size, origin, destination in own:
            values = jax.lax.dynamic_slice(source, origin, size)
            if add:
                values += jax.lax.dynamic_slice(into, destination, size)
            into = jax.lax.dynamic_update_slice(into, values, destination)
    return into


def _runs(picks: np.ndarray) -> list[tuple[int, int, int]]:
    """The length, first index and position of each run of consecutive indices; -1 is in none."""
    breaks = np.flatnonzero((np.diff(picks) != 1) | (picks[:-1] < 0)) + 1
    edges = itertools.pairwise([0, *breaks.tolist(), len(picks)])
    return [(end - start, int(picks[start]), start) for start, end in edges if picks[start] >= 0]


def _replicated(array: jax.Array) -> Sharding:
    if isinstance(array.sharding, NamedSharding):
        return NamedSharding(array.sharding.mesh, PartitionSpec())
    return array.sharding


def _gather(array: jax.Array) -> jax.Array:
    return _reshard(array, _replicated(array))


def _reshard(array: jax.Array, sharding: Sharding) -> jax.Array:
    """Among the array's own devices. `jax.device_put` would assemble new shards on the host."""
    if array.sharding == sharding:
        return array
    with _own_mesh(array):
        return resharder(sharding)(array)


def _own_mesh(array: jax.Array) -> Any:
    """A context in which to compute with `array`, whichever mesh the caller has set."""
    return jax.set_mesh(getattr(array.sharding, "mesh", None))
