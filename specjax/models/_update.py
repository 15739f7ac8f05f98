"""Reads a loaded model's weights under their checkpoint names, and gives it others."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from specjax._capabilities import TargetCapabilities
from specjax._checkpoint.pieces import can_reach, place_like, read_tensors
from specjax._checkpoint.weight_loaders import Sources, WeightLoader, parts
from specjax._nn.formats.arena import Arena
from specjax._sharding import mesh
from specjax._sharding.shard_spec import MODEL, ShardSpec
from specjax._util.checks import is_traced
from specjax.models._model import Model
from specjax.models._sharded import Sharded

_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def weights(model: Model, *, gradient: bool = False) -> dict[str, jax.Array]:
    """Copies of the model's weights, under the names and in the shapes that `with_weights` takes.

    Matrices have the model's dtype. Quantized ones, norms and biases are float32. A tied head is
    listed only as the embedding. On a mesh, a tensor is sharded along the axis that the model
    splits, if that divides evenly, and otherwise replicated. Several processes all make this call.

    Args:
        model: from `from_pretrained`.
        gradient: whether `model` is what `jax.grad` returned for one. Then a norm that the
            checkpoint stores minus 1, as Gemma's does, is not shifted, and the gradients of a KV
            head that several devices hold are summed.
    """
    if isinstance(model, Sharded):
        return weights(model.tree, gradient=gradient)
    sources = _sources(model)
    if is_traced(model):
        raise TypeError("model must be concrete: call weights outside jit")
    tensors: dict[str, jax.Array] = {}
    for part, loader in zip(parts(model)[0], sources.loaders, strict=True):
        if loader is None:
            continue
        offset, held = 0.0 if gradient else loader.offset, jax.tree.leaves(part)[0]
        for array, placement in loader.unpack(part):
            read = read_tensors(
                array, placement, loader.shapes, offset, add=gradient, earlier=tensors
            )
            for name, tensor in read.items():
                tensors[name] = place_like(tensor, held, _sharding(held, loader.axes(name)))
    return tensors


def with_weights(model: Model, weights: Mapping[str, Any]) -> Model:
    """A model like `model` in all but `weights`, so that no program is compiled again for it.

    `model` stays as it is, and shares the other weights. Several processes all make this call.
    JAX arrays go from device to device, unless the matrix is quantized or packed for "ffi".

    Args:
        model: from `from_pretrained`.
        weights: NumPy or JAX arrays of floats, under the names and in the shapes that the
            checkpoint has, such as "model.layers.0.mlp.up_proj.weight". All of them, or some.
            A matrix that is quantized in `model` is quantized again, to the same type.
    """
    if isinstance(model, Sharded):
        return Sharded(with_weights(model.tree, weights), model.mesh, model.specs)  # type: ignore[return-value]
    sources = _sources(model)
    _check(weights, sources)
    arena = Arena()

    def updated(old: Any, loader: WeightLoader | None) -> Any:
        names = [] if loader is None else [name for name in loader.shapes if name in weights]
        if loader is None or not names:
            return old
        array = jax.tree.leaves(old)[0]
        if loader.updates_on_device and all(can_reach(weights[name], array) for name in names):
            return loader.update_on_device(weights, old)
        tensors = {name: mesh.to_host(weights[name]) for name in names}
        # Whether an array is committed to its device is part of a program's signature.
        return loader.make(tensors, arena, array.sharding if array.committed else None, old)

    old, structure = parts(model)
    return structure.unflatten([updated(*pair) for pair in zip(old, sources.loaders, strict=True)])


def _sources(model: Any) -> Sources:
    sources = TargetCapabilities(model).sources
    if not isinstance(sources, Sources):
        raise TypeError(f"model must come from from_pretrained, got {type(model).__name__}")
    return sources


def _sharding(held: jax.Array, axes: tuple[ShardSpec, ...]) -> jax.sharding.Sharding:
    """For a tensor that was read from `held`. A whole model may not fit on each device."""
    if not isinstance(held.sharding, NamedSharding):
        return held.sharding
    split = (MODEL if axis.shards > 1 and axis.size % axis.shards == 0 else None for axis in axes)
    return NamedSharding(held.sharding.mesh, PartitionSpec(*split))


def _check(weights: Any, sources: Sources) -> None:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map tensors' names to arrays, got {type(weights).__name__}")
    loaders = filter(None, sources.loaders)
    shapes = {name: shape for loader in loaders for name, shape in loader.shapes.items()}
    for name, array in weights.items():
        if name not in shapes and name not in sources.ignored and not str(name).endswith(_HEAD):
            alike = difflib.get_close_matches(str(name), shapes, 1, 0)[0]
            raise ValueError(f"the model has no tensor {name!r}; the nearest name is {alike!r}")
        if not isinstance(array, np.ndarray | jax.Array):
            raise TypeError(f"{name} must be a NumPy or JAX array, got {type(array).__name__}")
        if is_traced(array):
            raise TypeError(f"{name} must be concrete: call with_weights outside jit")
        if name in shapes and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must hold floats, got {array.dtype}")
        if name in shapes and array.shape != shapes[name]:
            hint = "; checkpoints store [outputs, inputs]" * (array.shape == shapes[name][::-1])
            raise ValueError(f"{name} must have shape {shapes[name]}, got {array.shape}{hint}")
    # A `state_dict` lists a tied matrix under both of its names.
    for head in (name for name in weights if name.endswith(_HEAD) and name not in shapes):
        embedding = next(name for name in shapes if name.endswith(_EMBEDDING))
        if weights[head] is weights.get(embedding):
            continue
        if not np.array_equal(*mesh.to_host((weights[head], weights.get(embedding)))):
            raise ValueError(f"the model has no {head} of its own: it is tied to {embedding}")
