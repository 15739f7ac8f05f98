"""Cuts a long compiled loop into short calls, since Python sees Ctrl-C only between them."""

import time
from collections.abc import Iterator

import jax

_SECONDS = 0.15  # short enough for later turns to cost five times as much as the last
_GROWTH, _MOST_TURNS = 16, 1 << 16
_TURNS_ACROSS_PROCESSES = 8


def time_slices() -> Iterator[int]:
    """How many turns of the loop each call should run. Wait for one call before asking again."""
    turns = 1
    while True:
        began = time.perf_counter()
        yield turns
        turns = turns_per_slice(turns, time.perf_counter() - began)


def turns_per_slice(turns: int, seconds: float) -> int:
    """How many turns the next call should run, after so many took so long."""
    if jax.process_count() > 1:  # They must agree on the count, and their clocks would not.
        return _TURNS_ACROSS_PROCESSES
    return max(1, min(int(turns * _SECONDS / seconds), _GROWTH * turns, _MOST_TURNS))
