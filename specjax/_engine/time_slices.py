"""Cuts a long compiled loop into short calls, since Python sees Ctrl-C only between them."""

import itertools
import time
from collections.abc import Iterator

import jax

_SECONDS = 0.15  # short enough for later turns to cost five times as much as the last
_GROWTH, _MOST_TURNS = 16, 1 << 16
_TURNS_ACROSS_PROCESSES = 8


def time_slices() -> Iterator[int]:
    """How many turns of the loop each call should run. Wait for one call before asking again."""
    if jax.process_count() > 1:  # They must agree on the count, and their clocks would not.
        yield from itertools.repeat(_TURNS_ACROSS_PROCESSES)
    turns = 1
    while True:
        began = time.perf_counter()
        yield turns
        fitting = int(turns * _SECONDS / (time.perf_counter() - began))
        turns = max(1, min(fitting, _GROWTH * turns, _MOST_TURNS))
