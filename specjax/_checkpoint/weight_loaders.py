"""How each of a model's arrays is made from named tensors: at loading, and from new ones later."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from specjax._nn.linear import Linear
from specjax._nn.packing import Packer, from_panels, unpacked
from specjax._sharding.shard_spec import MODEL, ShardSpec

Tensors = Mapping[str, Any]  # NumPy arrays, or `Stored` ones that are read as they are sliced
Sharding = jax.sharding.Sharding | None


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """A float32 array: one tensor, plus `offset`."""

    name: str
    rows: ShardSpec
    rest: tuple[int, ...]
    offset: float

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.name: (self.rows.size, *self.rest)}

    @property
    def shards(self) -> int:
        return self.rows.shards

    def make(self, tensors: Tensors, packer: Packer, sharding: Sharding, old: Any = None) -> Any:
        values = tensors[self.name][:].astype(np.float32)
        if self.offset:
            values += np.float32(self.offset)
        return _placed(functools.partial(self.rows.take, values), self.shards, sharding)


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """`Linear`: several layers that share their input, one below another."""

    names: tuple[str, ...]
    sizes: tuple[ShardSpec, ...]
    inputs: ShardSpec
    bias: bool
    gated: bool

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        layers = dict(zip(self.names, self.sizes, strict=True))
        shapes: dict[str, tuple[int, ...]] = {
            f"{name}.weight": (rows.size, self.inputs.size) for name, rows in layers.items()
        }
        return shapes | {f"{name}.bias": (rows.size,) for name, rows in layers.items() if self.bias}

    @property
    def shards(self) -> int:
        return max(split.shards for split in (self.inputs, *self.sizes))

    def make(self, tensors: Tensors, packer: Packer, sharding: Sharding, old: Any = None) -> Any:
        """What `tensors` lacks comes from the `old` weights."""
        columns, inputs = sum(rows.local for rows in self.sizes), self.inputs.local
        summed = self.inputs.shards > 1

        def matrix(shard: int) -> np.ndarray:
            def before() -> np.ndarray:
                return unpacked(self._shard_of(old.matrix, shard), columns, inputs, self.gated)

            return packer.matrix(self._parts(tensors, "weight", shard, before), self.gated)

        def bias(shard: int) -> np.ndarray:
            def before() -> np.ndarray:
                kept = self._shard_of(old.bias, shard)
                return from_panels(kept, columns, self.gated) if packer.packed else kept

            parts = self._parts(tensors, "bias", shard, before)
            values = np.concatenate([part[:].astype(np.float32) for part in parts])
            # The shards' products are added up, and the sum must hold the bias once.
            return packer.bias(np.zeros_like(values) if summed and shard else values, self.gated)

        def made(kind: str, shard: Callable[[int], np.ndarray], otherwise: Any) -> Any:
            given = any(f"{name}.{kind}" in tensors for name in self.names)
            return _placed(shard, self.shards, sharding) if given else otherwise

        return Linear(
            made("weight", matrix, old and old.matrix),
            made("bias", bias, old and old.bias),
            inputs,
            columns // 2 if self.gated else columns,
            self.gated,
            row_parallel_axis=MODEL if summed else None,
        )

    def _parts(
        self, tensors: Tensors, kind: str, shard: int, before: Callable[[], np.ndarray]
    ) -> list[Any]:
        parts, first, before = [], 0, functools.cache(before)
        for name, rows in zip(self.names, self.sizes, strict=True):
            if (tensor := tensors.get(f"{name}.{kind}")) is None:
                parts.append(before()[first : first + rows.local])
            else:
                part = rows.take(tensor, shard)
                parts.append(part if kind == "bias" else self.inputs.take(part, shard, 1))
            first += rows.local
        return parts

    def _shard_of(self, array: jax.Array, shard: int) -> np.ndarray:
        if self.shards == 1:
            return np.asarray(array)
        first = shard * (len(array) // self.shards)
        return next(
            np.asarray(part.data)
            for part in array.addressable_shards
            if part.index[0].start == first
        )


WeightLoader = Vector | Matrix


@dataclasses.dataclass(frozen=True)
class Sources:
    """A model's recipes, as a static attribute of it.

    Attributes:
        recipes: one for each of `parts(model)`; None for one that no tensor gives.
        ignored: the checkpoint's other tensors.
        digest: a hash of the tensors' names, which tells apart checkpoints that differ in nothing
            else. `jit` compares `Sources` at every call, so nothing more is compared.
    """

    recipes: tuple[WeightLoader | None, ...] = dataclasses.field(compare=False, repr=False)
    ignored: frozenset[str] = dataclasses.field(compare=False, repr=False)
    digest: int


def parts(model: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, with `Linear` left in one piece."""
    return jax.tree.flatten(model, is_leaf=lambda node: isinstance(node, Linear))


def _placed(make: Callable[[int], np.ndarray], shards: int, sharding: Sharding) -> jax.Array:
    """The shards one after another on axis 0. A process makes only those that it holds."""
    if sharding is None:
        return jax.device_put(make(0))
    if shards == 1:
        whole = make(0)
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    make = functools.cache(make)
    held = sharding.addressable_devices_indices_map((shards,))
    pieces = [jax.device_put(make(index[0].start), device) for device, index in held.items()]  # type: ignore[index]
    rows, *rest = pieces[0].shape
    return jax.make_array_from_single_device_arrays((shards * rows, *rest), sharding, pieces)
