"""Copies between a checkpoint's tensors and the arrays that fuse and shard them, on the device."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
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
        new = _write(kept, sources, pieces, old.shape, old.dtype, offset)
    return place_like(new, old, old.sharding)


def read_tensors(
    array: jax.Array,
    placement: Placement,
    shapes: Mapping[str, tuple[int, ...]],
    offset: float,
    *,
    add: bool,
    earlier: Mapping[str, jax.Array],
) -> dict[str, jax.Array]:
    """The tensors that `array` holds, less `offset`, whole on each of its devices.

    Args:
        add: whether to sum the pieces that overlap, which otherwise are taken to be equal.
        earlier: what was read from other arrays, which may hold other pieces of the same tensors.
    """
    begun = [_gather(earlier[name]) if name in earlier else None for name in placement]
    layouts = tuple((shapes[name], pieces) for name, pieces in placement.items())
    with _own_mesh(array):
        return dict(zip(placement, _read(_gather(array), begun, layouts, offset, add), strict=True))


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


# These two programs know no names, so all of a model's layers share them.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _write(
    kept: jax.Array | None,
    tensors: list[jax.Array],
    pieces: tuple[tuple[Piece, ...], ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: float,
) -> jax.Array:
    array = jnp.zeros(shape, dtype) if kept is None else kept
    for tensor, own in zip(tensors, pieces, strict=True):
        tensor = tensor.astype(dtype) + offset if offset else tensor.astype(dtype)
        for size, in_tensor, in_array in own:
            array = _put(array, _slice(tensor, in_tensor, size), in_array)
    return array


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _read(
    array: jax.Array,
    begun: list[jax.Array | None],
    layouts: tuple[tuple[tuple[int, ...], tuple[Piece, ...]], ...],
    offset: float,
    add: bool,
) -> list[jax.Array]:
    array, tensors = array - offset if offset else array, []
    for tensor, (shape, pieces) in zip(begun, layouts, strict=True):
        tensor = jnp.zeros(shape, array.dtype) if tensor is None else tensor
        for size, in_tensor, in_array in pieces:
            values = _slice(array, in_array, size)
            values = values + _slice(tensor, in_tensor, size) if add else values
            tensor = _put(tensor, values, in_tensor)
        tensors.append(tensor)
    return tensors


def _slice(array: jax.Array, start: tuple[int, ...], size: tuple[int, ...]) -> jax.Array:
    """Here and in `_put`, `array` may have more leading axes than the slice."""
    return jax.lax.dynamic_slice(array, start, (1,) * (array.ndim - len(size)) + size).reshape(size)


def _put(array: jax.Array, values: jax.Array, start: tuple[int, ...]) -> jax.Array:
    return jax.lax.dynamic_update_slice(array, values[(None,) * (array.ndim - values.ndim)], start)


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
