"""Weight loaders: how each of a model's arrays is made from named tensors, and read back."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from specjax._checkpoint.pieces import Placement, pieces_of, update_array
from specjax._checkpoint.quantize import quantize_rows
from specjax._nn.formats import FORMATS
from specjax._nn.formats.arena import Arena, ScratchArena
from specjax._nn.formats.blocks import FLOAT_TYPES, QuantizedRows
from specjax._nn.formats.panels import from_panel_order, to_panel_order
from specjax._nn.formats.quantized import Quantized
from specjax._nn.linear import Linear
from specjax._sharding.mesh import to_host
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
    updates_on_device = True

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.name: (self.rows.size, *self.rest)}

    @property
    def shards(self) -> int:
        return self.rows.shards

    def make(self, tensors: Tensors, arena: Arena, sharding: Sharding, old: Any = None) -> Any:
        values = tensors[self.name][:].astype(np.float32)
        if self.offset:
            values += np.float32(self.offset)
        return _device_put(functools.partial(self.rows.take, values), self.shards, sharding)

    def update_on_device(self, tensors: Tensors, old: jax.Array) -> jax.Array:
        return update_array(old, self._placement, tensors, self.offset)

    def unpack(self, made: jax.Array) -> Iterator[tuple[jax.Array, Placement]]:
        yield made, self._placement

    def axes(self, name: str) -> tuple[ShardSpec, ...]:
        return self.rows, *map(ShardSpec.whole, self.rest)

    @functools.cached_property
    def _placement(self) -> Placement:
        specs, local = self.axes(self.name), self.rows.local
        shards = (pieces_of(specs, shard, shard * local) for shard in range(self.shards))
        return {self.name: tuple(piece for pieces in shards for piece in pieces)}


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """A `Linear` that fuses several projections of the same input, such as q, k and v.

    `types` has each projection's block type. Floats that are given for a quantized one are rounded.
    """

    names: tuple[str, ...]
    sizes: tuple[ShardSpec, ...]
    inputs: ShardSpec
    bias: bool
    gated: bool
    format: str
    dtype: np.dtype
    types: tuple[str, ...]
    offset = 0.0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = [(name, rows.size) for name, rows in zip(self.names, self.sizes, strict=True)]
        shapes = {f"{name}.weight": (size, self.inputs.size) for name, size in sizes}
        return shapes | {f"{name}.bias": (size,) for name, size in sizes if self.bias}

    @property
    def shards(self) -> int:
        return max(spec.shards for spec in (self.inputs, *self.sizes))

    @property
    def updates_on_device(self) -> bool:
        """Packing and quantizing are done on the host."""
        return self.format == "plain" and FLOAT_TYPES.keys() >= set(self.types)

    def make(self, tensors: Tensors, arena: Arena, sharding: Sharding, old: Any = None) -> Any:
        """What `tensors` lacks comes from the `old` weights."""
        row_parallel, layout = self.inputs.shards > 1, FORMATS[self.format]

        def matrix(shard: int) -> np.ndarray:
            return self.pack(
                tensors, shard, arena, lambda: _shard_of(old.matrix, shard, self.shards)
            )

        def bias(shard: int) -> np.ndarray:
            def before() -> np.ndarray:
                return self._unpack("bias", _shard_of(old.bias, shard, self.shards))

            parts = self._parts(tensors, "bias", shard, before)
            values = np.concatenate([part[:].astype(np.float32) for part in parts])
            if row_parallel and shard:  # the all-reduce must add the bias only once
                values = np.zeros_like(values)
            return to_panel_order(values, self.gated) if layout.PANEL_ORDER else values

        def load(kind: str, shard: Callable[[int], np.ndarray], otherwise: Any) -> Any:
            given = any(f"{name}.{kind}" in tensors for name in self.names)
            return _device_put(shard, self.shards, sharding) if given else otherwise

        arrays = load("weight", matrix, old and old.matrix), load("bias", bias, old and old.bias)
        return self.linear(*arrays)

    def pack(self, tensors: Tensors, shard: int, arena: Arena, old: Callable[[], Any]) -> Any:
        """One shard of the matrix, on the host. What `tensors` lacks comes from the `old` shard."""
        parts = self._parts(tensors, "weight", shard, lambda: self._unpack("weight", old()))
        return FORMATS[self.format].pack(parts, self.dtype, self.gated, arena)

    def linear(self, matrix: jax.Array, bias: jax.Array | None) -> Linear:
        outputs = self._columns // (1 + self.gated)
        axis = MODEL if self.inputs.shards > 1 else None
        return Linear(matrix, bias, self.inputs.local, outputs, self.gated, axis, self.format)

    def update_on_device(self, tensors: Tensors, old: Linear) -> Linear:
        new = (update_array(array, placed, tensors, 0.0) for array, placed in self.unpack(old))
        return dataclasses.replace(old, matrix=next(new), bias=next(new, None))

    def unpack(self, made: Linear) -> Iterator[tuple[jax.Array, Placement]]:
        """The matrix and any bias as the plain format has them, and the tensors that each holds."""
        for kind, placement in self._placements.items():
            array: Any = made.matrix if kind == "weight" else made.bias
            if self.format != "plain":
                shards = np.split(to_host(array), self.shards)
                plain = [np.asarray(self._unpack(kind, shard)) for shard in shards]
                array = _device_put(plain.__getitem__, self.shards, array.sharding)
            yield array, placement

    def axes(self, name: str) -> tuple[ShardSpec, ...]:
        layer, _, kind = name.rpartition(".")
        rows = self.sizes[self.names.index(layer)]
        return (rows, self.inputs) if kind == "weight" else (rows,)

    @property
    def _columns(self) -> int:
        return sum(rows.local for rows in self.sizes)

    @functools.cached_property
    def _placements(self) -> dict[str, Placement]:
        placements: dict[str, Placement] = {}
        for kind in ("weight", "bias")[: 1 + self.bias]:
            placement = placements[kind] = {f"{name}.{kind}": () for name in self.names}
            # Only the first shard of a row-parallel matrix has its bias.
            shards = 1 if kind == "bias" and self.inputs.shards > 1 else self.shards
            first = 0
            for shard, name in itertools.product(range(shards), list(placement)):
                placement[name] += tuple(pieces_of(axes := self.axes(name), shard, first))
                first += axes[0].local
        return placements

    def _unpack(self, kind: str, shard: np.ndarray) -> Any:
        layout = FORMATS[self.format]
        if kind == "weight":
            return layout.unpack(shard, self._columns, self.inputs.local, self.gated)
        return from_panel_order(shard, self._columns, self.gated) if layout.PANEL_ORDER else shard

    def _parts(
        self, tensors: Tensors, kind: str, shard: int, before: Callable[[], np.ndarray]
    ) -> list[Any]:
        parts, first, before = [], 0, functools.cache(before)
        for name, rows, block_type in zip(self.names, self.sizes, self.types, strict=True):
            if (tensor := tensors.get(f"{name}.{kind}")) is None:
                parts.append(before()[first : first + rows.local])
            elif kind == "bias":
                parts.append(rows.take(tensor, shard))
            else:
                part = _take(rows, self._rounded(tensor, block_type), shard, 0)
                parts.append(_take(self.inputs, part, shard, 1))
            first += rows.local
        return parts

    def _rounded(self, tensor: Any, block_type: str) -> Any:
        if block_type in FLOAT_TYPES:
            return tensor
        if not isinstance(tensor, QuantizedRows):
            tensor = quantize_rows(tensor, block_type)
        # The format is one of floats where a mesh would cut the blocks in two.
        return tensor if isinstance(FORMATS[self.format], Quantized) else np.asarray(tensor)


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertMatrices:
    """A `Linear` whose matrix has a leading axis, with each expert's laid out as `each` says.

    Attributes:
        prefix: comes before an expert's number and one of `each.names`, in a tensor's name.
        stack: if the checkpoint has no such tensors, the name of the one that holds them all, as
            `[experts, each's rows, inputs]`.
    """

    each: Matrix
    experts: ShardSpec
    prefix: str
    stack: str | None
    offset = 0.0

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        count, own = self.experts.size, self.each.shapes
        if self.stack is not None:
            rows = sum(shape[0] for shape in own.values())
            return {self.stack: (count, rows, self.each.inputs.size)}
        return {f"{self.prefix}{i}.{name}": own[name] for i in range(count) for name in own}

    @property
    def shards(self) -> int:
        return self.experts.shards

    @property
    def updates_on_device(self) -> bool:
        return self.each.updates_on_device

    def make(self, tensors: Tensors, arena: Arena, sharding: Sharding, old: Any = None) -> Any:
        """What `tensors` lacks comes from the `old` weights."""
        each, scratch = self.each, ScratchArena()

        def matrices(shard: int) -> np.ndarray:
            before, out = old and _shard_of(old.matrix, shard, self.shards), None
            # Padding, which no token chooses, repeats the last expert.
            for i, expert in enumerate(self.experts.picks[shard] % self.experts.size):
                given = self._tensors_of(tensors, expert)
                kept: Callable[[], Any] = functools.partial(operator.getitem, before, i)
                matrix = each.pack(given, 0, scratch, kept) if given else kept()
                if out is None:
                    out = arena.array((self.experts.local, *matrix.shape), matrix.dtype)
                out[i] = matrix
            assert out is not None
            return out

        return each.linear(_device_put(matrices, self.shards, sharding), None)

    def update_on_device(self, tensors: Tensors, old: Linear) -> Linear:
        return self.each.linear(update_array(old.matrix, self._placement, tensors, 0.0), None)

    def unpack(self, made: Linear) -> Iterator[tuple[jax.Array, Placement]]:
        array = made.matrix
        if self.each.format != "plain":
            plain = np.stack([self.each._unpack("weight", one) for one in to_host(array)])
            shards = np.split(plain, self.shards)
            array = _device_put(shards.__getitem__, self.shards, array.sharding)
        yield array, self._placement

    def axes(self, name: str) -> tuple[ShardSpec, ...]:
        whole = tuple(map(ShardSpec.whole, self.shapes[name][-2:]))
        return whole if self.stack is None else (self.experts, *whole)

    @functools.cached_property
    def _placement(self) -> Placement:
        if self.stack is not None:
            specs, local = self.axes(self.stack), self.experts.local
            shards = (pieces_of(specs, shard, shard * local) for shard in range(self.shards))
            return {self.stack: tuple(piece for pieces in shards for piece in pieces)}
        return {
            f"{self.prefix}{expert}.{name}": tuple(
                piece._replace(in_array=(i, *piece.in_array)) for piece in pieces
            )
            for i, expert in enumerate(self.experts.picks.ravel().tolist())
            if expert >= 0
            for name, pieces in self.each._placements["weight"].items()
        }

    def _tensors_of(self, tensors: Tensors, expert: int) -> Tensors:
        """One expert's, under the names that `each` has for them."""
        names = self.each.shapes
        if self.stack is not None:
            whole = tensors[self.stack][expert : expert + 1][0]
            return dict(zip(names, np.split(whole, len(names)), strict=True))
        found = {name: tensors.get(f"{self.prefix}{expert}.{name}") for name in names}
        return {name: tensor for name, tensor in found.items() if tensor is not None}


WeightLoader = Vector | Matrix | ExpertMatrices


@dataclasses.dataclass(frozen=True)
class Sources:
    """A model's weight loaders, as a static attribute of it.

    Attributes:
        loaders: one for each of `parts(model)`; None for one that no tensor gives.
        ignored: the checkpoint's other tensors.
        digest: a hash of the tensors' names, which tells apart checkpoints that differ in nothing
            else. `jit` compares `Sources` at every call, so nothing more is compared.
    """

    loaders: tuple[WeightLoader | None, ...] = dataclasses.field(compare=False, repr=False)
    ignored: frozenset[str] = dataclasses.field(compare=False, repr=False)
    digest: int

    @property
    def block_types(self) -> list[str]:
        """The quantized types among the matrices, in alphabetical order."""
        inner = (x.each if isinstance(x, ExpertMatrices) else x for x in self.loaders)
        matrices = (loader for loader in inner if isinstance(loader, Matrix))
        return sorted({kind for matrix in matrices for kind in matrix.types} - FLOAT_TYPES.keys())


def parts(model: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, with `Linear` left in one piece."""
    return jax.tree.flatten(model, is_leaf=lambda node: isinstance(node, Linear))


def _take(spec: ShardSpec, tensor: Any, shard: int, axis: int) -> Any:
    picks = spec.picks[shard % spec.shards]
    if isinstance(tensor, QuantizedRows) and not np.array_equal(picks, np.arange(spec.size)):
        return tensor.take(picks, axis)
    return spec.take(tensor, shard, axis)


def _shard_of(array: jax.Array, shard: int, shards: int) -> np.ndarray:
    if shards == 1:
        return np.asarray(array)
    held = {part.index[0].start: part.data for part in array.addressable_shards}
    return np.asarray(held[shard * (len(array) // shards)])


def _device_put(make: Callable[[int], np.ndarray], shards: int, sharding: Sharding) -> jax.Array:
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
