"""Bounds the time and the memory that compiling takes."""

from specjax._grammar.automaton import NoAutomaton

MAX_STEPS = 2_000_000  # A step takes about a microsecond, and keeps at most a few objects.


class Budget:
    """It counts steps and not seconds, so a constraint compiles the same way on every machine."""

    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise NoAutomaton(f"compiling it takes more than the limit of {MAX_STEPS:,} steps")
