"""Frozen dataclasses that are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

T = TypeVar("T")


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a `record` that is part of the compiled program, not data."""
    return dataclasses.field(default=default, metadata={"static": True})


def on_mesh(
    *,
    per_device: bool = False,
    shared: bool = False,
    shared_at_rank: int | None = None,
    padding: int = 0,
) -> Any:
    """Marks a field for sharding. An unmarked one is taken to be an array of one row a request.

    Args:
        per_device: each device keeps its own value, which may be any pytree.
        shared: it may be any pytree, and all requests share it.
        shared_at_rank: an array of this rank has no batch axis, and all requests share it.
        padding: its value in the rows that pad the batch to a multiple of the devices.
    """
    marks = {"per_device": per_device, "shared_at_rank": shared_at_rank, "padding": padding}
    return dataclasses.field(metadata=marks | ({"shared": True} if shared else {}))


@dataclass_transform(frozen_default=True, field_specifiers=(on_mesh,))
def record(cls: type[T]) -> type[T]:
    # Not `register_dataclass`: under it two classes of one shape have equal tree structures, and
    # `jit` now and then runs the program of one for the other.
    made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(made)
    statics = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in statics]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in leaves], tuple(getattr(node, n) for n in statics)

    def flatten_with_keys(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, settings = flatten(node)
        return list(zip(keys, children, strict=True)), settings

    def unflatten(settings: tuple[Any, ...], children: Iterable[Any]) -> T:
        return made(**dict(zip(statics + leaves, (*settings, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    return made


def rebuild(tree: T) -> T:
    """The same pytree from new nodes.

    NNX's transforms refuse a module that was made outside the loop or branch that is being traced.
    """
    return jax.tree.map(lambda leaf: leaf, tree)


@jax.jit
def copy_tree(arrays: Any) -> Any:
    return jax.tree.map(jnp.copy, arrays)
