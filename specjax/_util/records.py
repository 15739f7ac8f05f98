"""Frozen dataclasses that are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a `record` that is part of the compiled program, not data."""
    return dataclasses.field(default=default, metadata={"static": True})


def on_mesh(
    *, per_device: bool = False, shared_at_rank: int | None = None, padding: int = 0
) -> Any:
    """A field that is not simply an array with a row for each request, as a mesh would assume.

    Args:
        per_device: each device has a version of its own, of any form.
        shared_at_rank: with so many axes, it is the same for all requests.
        padding: what it holds in the rows that fill up a batch.
    """
    marks = {"per_device": per_device, "shared_at_rank": shared_at_rank, "padding": padding}
    return dataclasses.field(metadata=marks)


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
