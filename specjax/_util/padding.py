"""Pads arrays to a few standard sizes, so that similar calls share a compiled program."""

from typing import Any

from specjax._util.checks import numpy_for


def bucket(size: int, smallest: int) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def pad_to(ids: Any, width: int) -> Any:
    """Truncates the last axis to `width`, or pads it with -1."""
    ids = ids[..., :width]
    spare = [(0, 0)] * (ids.ndim - 1) + [(0, width - ids.shape[-1])]
    return numpy_for(ids).pad(ids, spare, constant_values=-1)
