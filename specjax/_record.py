"""Frozen dataclasses that are pytrees."""

import dataclasses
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
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
