"""Checks of index values, which can only be made where the values are not traced."""

from typing import Any

import numpy as np

from specjax._util.checks import INT32, is_traced


def wide_indices(value: Any) -> np.ndarray:
    """Concrete indices on the host, in a type whose sums and differences cannot overflow."""
    return np.asarray(value).astype(np.int64).clip(-(2**40), 2**40)


def check_values(name: str, value: Any, low: int = INT32.min, high: int = INT32.max) -> None:
    """Raises if `value` is concrete and has an entry that is not from `low` to `high`."""
    if is_traced(value):
        return
    array = np.asarray(value)
    if (wrong := array[(array < low) | (array > high)]).size:
        raise ValueError(f"{name} must be from {low} to {high}, got {wrong[0]}")


def check_disjoint(what: str, start: np.ndarray, end: np.ndarray) -> None:
    """Raises if two requests' ranges overlap."""
    requests = np.flatnonzero(start < end)
    requests = requests[np.argsort(start[requests], kind="stable")]
    if (clashes := np.flatnonzero(end[requests[:-1]] > start[requests[1:]])).size:
        first, second = sorted(requests[clashes[0] : clashes[0] + 2])
        raise ValueError(f"{what} must not overlap, but those of requests {first} and {second} do")


def check_ranges(
    names: tuple[str, str],
    shape: tuple[int, ...],
    rows: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    *,
    written: bool = False,
) -> None:
    """Raises unless columns start:end of each row lie in a table. An empty range may be anywhere.

    `names` are the caller's names for the rows and the ranges, for error messages.
    """
    height, width = shape
    used = start != end
    check_values(names[0], rows[used], 0, height - 1)
    if (wrong := np.flatnonzero(used & ((start < 0) | (end < start) | (end > width)))).size:
        b = wrong[0]
        raise ValueError(
            f"{names[1]} must be a range within the table's {width} columns, "
            f"got {start[b]}:{end[b]} for request {b}"
        )
    if written:
        origin = np.where(used, rows, 0) * width
        check_disjoint(f"the ranges {names[1]}", origin + start, origin + end)
