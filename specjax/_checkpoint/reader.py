"""Reads a checkpoint's tensors into weights, one matrix at a time, each straight to its devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax._backends import cpu
from specjax._backends.dispatch import Implementation, check_implementation, ffi_available
from specjax._checkpoint.files import Checkpoint
from specjax._checkpoint.precision import default_dtype, read_dtype
from specjax._checkpoint.quantize import RECIPES
from specjax._checkpoint.weight_loaders import (
    ExpertMatrices,
    Matrix,
    Sources,
    Vector,
    WeightLoader,
    parts,
)
from specjax._nn.formats import choose_format
from specjax._nn.formats.arena import Arena
from specjax._nn.formats.blocks import BLOCK_TYPES, QuantizedRows
from specjax._nn.formats.quantized import type_of
from specjax._nn.linear import Linear
from specjax._sharding.shard_spec import DATA, MODEL, ShardSpec, split_heads

Size = int | ShardSpec


class Reader:
    """A size that is a `ShardSpec` is sharded on the mesh's "model" axis; all else is replicated.

    Put what it returns into a model unchanged: `sources` finds each array's loader by identity.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: Any = None,
        implementation: Implementation = None,
        mesh: Mesh | None = None,
        quantize: str | None = None,
    ) -> None:
        check_implementation(implementation)
        _check_mesh(mesh)
        self.checkpoint, self.mesh, self._quantize = checkpoint, mesh, quantize
        self.shards = 1 if mesh is None else mesh.shape.get(MODEL, 1)
        self._dtype = None if dtype is None else read_dtype(dtype)
        self._device = (jax.local_devices() if mesh is None else mesh.local_devices)[0]
        self.implementation = implementation or self._default_implementation()
        if self.implementation == "ffi":
            self._check_ffi()
        self._arena = Arena()
        self._read: set[str] = set()
        self._made: list[tuple[Any, WeightLoader]] = []

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The matrices' dtype. It is lazy, because finding the default may download the weights."""
        if self._dtype is not None:
            return self._dtype
        config = self.checkpoint.json("config.json") or {}
        levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
        stated = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
        weights = self.checkpoint.size // self.shards
        return default_dtype(next(filter(None, stated), None), self._device, weights)

    def split(self, size: int) -> ShardSpec:
        """Between quantized blocks, if there may be any."""
        block = self._longest_block if size % self._longest_block == 0 else 32
        if self._longest_block == 1 or size % block:
            return ShardSpec.evenly(size, self.shards)
        return ShardSpec.evenly(size // block, self.shards) * block

    def heads(self, heads: int, kv_heads: int) -> tuple[ShardSpec, ShardSpec]:
        return split_heads(heads, kv_heads, self.shards)

    def matrix(
        self,
        prefix: str,
        names: Sequence[str],
        inputs: Size,
        *sizes: Size,
        bias: bool = False,
        gated: bool = False,
        output: bool = False,
        quantize: bool = True,
    ) -> Linear:
        """One fused matrix from the projections `names`, which share their input.

        `output` marks the matrix that gives the logits. Without `quantize`, it stays as stored.
        """
        layers, rows = tuple(prefix + name for name in names), tuple(map(ShardSpec.whole, sizes))
        spec = ShardSpec.whole(inputs)
        pairs = zip(layers, rows, strict=True)
        stored = [
            self.checkpoint.stored(f"{name}.weight", (n.size, spec.size)) for name, n in pairs
        ]
        types = tuple(self._block_type(t, output) if quantize else type_of(t) for t in stored)
        return self._make(self._matrix_loader(layers, rows, spec, types, bias, gated))

    def experts(
        self, module: str, names: Sequence[str], stack: str, count: int, inputs: int, outputs: int
    ) -> Linear:
        """Like `matrix`, for each of `count` experts. Two `names` make it gated.

        They are read from the tensor `stack` if there is one, else from "experts.0." and so on.
        """
        prefix, stack = f"{module}experts.", module + stack
        if is_stacked := stack in self.checkpoint.tensor_names:
            stored = [self.checkpoint.stored(stack, (count, len(names) * outputs, inputs))]
            stored *= len(names)
        else:
            stored = [
                self.checkpoint.stored(f"{prefix}0.{n}.weight", (outputs, inputs)) for n in names
            ]
        rows, types = (ShardSpec.whole(outputs),) * len(names), tuple(map(self._block_type, stored))
        each = self._matrix_loader(
            tuple(names), rows, ShardSpec.whole(inputs), types, False, len(names) == 2
        )
        spec = ShardSpec.evenly(count, self.shards)
        return self._make(ExpertMatrices(each, spec, prefix, stack if is_stacked else None))

    def scale(self, name: str, size: Size, offset: float = 0.0) -> jax.Array:
        """A norm's weight as float32, plus `offset`: some models store it minus 1."""
        return self._make(Vector(f"{name}.weight", ShardSpec.whole(size), (), offset))

    def array(self, name: str, size: Size, *rest: int) -> jax.Array:
        """Any tensor, as float32."""
        return self._make(Vector(name, ShardSpec.whole(size), rest, 0.0))

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        """As it is stored, on the host."""
        self._read.add(name)
        return self.checkpoint.tensor(name, shape)

    def refuse_unread(self, harmless: Callable[[str], bool] = lambda name: False) -> None:
        """Raises for an unread tensor: it is a part of the model that would be silently missing."""
        left = self.checkpoint.tensor_names - self._read
        if unread := sorted(name for name in left if not harmless(name)):
            raise ValueError(
                f"{self.checkpoint.name} has tensors that its config does not account for: "
                f"{', '.join(unread[:3])}{', ...' if unread[3:] else ''}"
            )

    def sources(self, model: Any) -> Sources:
        loaders = {id(made): loader for made, loader in self._made}
        return Sources(
            tuple(loaders.get(id(part)) for part in parts(model)[0]),
            self.checkpoint.tensor_names - self._read,
            hash(frozenset(self._read)),
        )

    @functools.cached_property
    def _longest_block(self) -> int:
        """In weights; 1 for a model that is not quantized."""
        if self._quantize:
            return BLOCK_TYPES[RECIPES[self._quantize][1]].weights
        stored = self.checkpoint.gguf.tensors.values() if self.checkpoint.gguf else ()
        return max(
            (BLOCK_TYPES[t.type].weights for t in stored if t.type in BLOCK_TYPES), default=1
        )

    def _matrix_loader(
        self,
        names: tuple[str, ...],
        rows: tuple[ShardSpec, ...],
        inputs: ShardSpec,
        types: tuple[str, ...],
        bias: bool,
        gated: bool,
    ) -> Matrix:
        local = [(kind, each.local) for kind, each in zip(types, rows, strict=True)]
        if not all(_keeps_blocks(inputs, BLOCK_TYPES[kind].weights) for kind in types):
            local = []
        weight_format = choose_format(self.dtype, inputs.local, self.implementation, local)
        return Matrix(names, rows, inputs, bias, gated, weight_format, self.dtype, types)

    def _block_type(self, tensor: Any, output: bool = False) -> str:
        if self._quantize is not None:
            if isinstance(tensor, QuantizedRows):
                raise ValueError(
                    f"{self.checkpoint.name} is already quantized, to {tensor.type}: drop quantize="
                )
            kind = RECIPES[self._quantize][0 if output else 1]
            if tensor.shape[-1] % BLOCK_TYPES[kind].weights == 0:
                return kind
        return type_of(tensor)

    def _make(self, loader: WeightLoader) -> Any:
        sharding: Any = cpu.sharding() if self.implementation == "ffi" else None
        if self.mesh is not None:
            spec = PartitionSpec(MODEL) if loader.shards > 1 else PartitionSpec()
            sharding = NamedSharding(self.mesh, spec)
        tensors = {name: self.checkpoint.stored(name, each) for name, each in loader.shapes.items()}
        self._read.update(tensors)
        made = loader.make(tensors, self._arena, sharding)
        self._made.append((made, loader))
        return made

    def _default_implementation(self) -> Implementation:
        suits = self._device.platform == "cpu" and self._dtype != np.float16
        return "ffi" if suits and ffi_available() else "xla"

    def _check_ffi(self) -> None:
        if self._dtype == np.float16:
            raise ValueError("implementation='ffi' has no float16; use 'xla', or bfloat16")
        if self._device.platform != "cpu":
            if self.mesh is not None:
                raise ValueError(
                    f"implementation='ffi' needs a mesh of CPUs, got {self._device.device_kind}"
                )
            self._device = jax.local_devices(backend="cpu")[0]


def _keeps_blocks(inputs: ShardSpec, block: int) -> bool:
    """Whether every shard takes whole blocks. A shard's inputs are a run, then perhaps padding."""
    firsts = inputs.picks[:, ::block]
    whole = np.where(firsts < 0, -1, firsts - firsts % block).repeat(block, 1)
    found = np.where(inputs.picks < 0, -1, inputs.picks - inputs.picks % block)
    return np.array_equal(whole, found)


def _check_mesh(mesh: Any) -> None:
    if mesh is None:
        return
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if not mesh.axis_names or not set(mesh.axis_names) <= {DATA, MODEL}:
        raise ValueError(
            f"a mesh's axes must be {DATA!r}, {MODEL!r} or both, got {mesh.axis_names}"
        )
    if not mesh.local_devices:
        raise ValueError(f"mesh has no device of this process, number {jax.process_index()}")
