"""A state as one program sees it, so that a kernel can call the code that defines a stage."""

import dataclasses
from typing import Any

import jax

from specjax._backends.gpu.lanes import Ref
from specjax._state.state import State
from specjax._state.tree_budget import TreeBudget

_SCALARS = "hits", "expected", "clock"


def one_request(state: State, b: jax.Array, refs: dict[str, Ref]) -> State:
    """With scalars for request b's status, length and budget. Its text is the whole batch's ref."""
    limits = {name: refs[name][b] for name in ("prompt_lengths", "budgets")}
    return dataclasses.replace(
        state,
        status=refs["status"][b],
        lengths=refs["lengths"][b],
        text=refs["text"],
        requests=dataclasses.replace(state.requests, **limits),
    )


def fields(record: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def pace_scalars(pace: TreeBudget) -> dict[str, jax.Array]:
    """Each as an array [1], which a kernel can index."""
    return {name: getattr(pace, name).reshape(1) for name in _SCALARS}


def with_scalars(pace: TreeBudget, scalars: dict[str, Ref]) -> TreeBudget:
    """The reverse of `pace_scalars`, from arrays or refs."""
    return dataclasses.replace(pace, **{name: scalars[name][0] for name in _SCALARS})
