"""A state as one program sees it, so that a kernel can call the functions of `stopping.py`."""

import dataclasses
from typing import Any

import jax

from specjax._backends.gpu.lanes import Ref
from specjax._state.state import State


def fields(record: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def one_request(state: State, b: jax.Array, refs: dict[str, Ref]) -> State:
    """With scalars for request b's status, length and budget. Its text is the whole batch's ref."""
    state = state.with_requests(
        prompt_lengths=refs["prompt_lengths"][b], budgets=refs["budgets"][b]
    )
    status, lengths = refs["status"][b], refs["lengths"][b]
    return dataclasses.replace(state, status=status, lengths=lengths, text=refs["text"])
