"""Numbers between bounds, as automata over their digits."""

import math
import sys
from collections.abc import Iterator
from decimal import Decimal

from specjax.constraints._budget import Budget
from specjax.constraints._expression import Concat, Dfa, Either, Expression
from specjax.constraints._nfa import explore

_NEAR_ZERO = 1e-20  # stands in for the float next to 0, which has 324 digits

# Digits before the point, or None after it; digits after it; and the sign of text minus bound.
_Comparison = tuple[int | None, int, int]
# The kind of character that came last, the remainder, and a comparison for each bound.
_State = tuple[str, int, tuple[_Comparison, ...]]


def inclusive(bound: float, exclusive: bool, integer: bool, direction: int, other: float) -> float:
    """The first value from `bound` on in `direction`, 1 or -1, that is within it once parsed.

    A reader rounds a decimal to a float, so 0.99999999999999999999 is not below 1.
    """
    if integer:
        first = direction * math.ceil(direction * bound)
        return first + direction * (exclusive and first == bound)
    if exclusive and bound == 0:
        return direction * min(_NEAR_ZERO, abs(other) / 2 or _NEAR_ZERO)
    value = float(max(-sys.float_info.max, min(bound, sys.float_info.max)))
    outside = direction * value < direction * bound or (exclusive and value == bound)
    return math.nextafter(value, direction * math.inf) if outside else value


def between(low: float, high: float, integer: bool, step: int, budget: Budget) -> Expression:
    """Numbers with no exponent. Either bound may be infinite, and `step` divides an integer."""
    signs: list[Expression] = []
    if high >= 0:
        signs.append(_magnitudes(max(low, 0), high, integer, step, budget))
    if low < 0:
        signs.append(Concat(["-", _magnitudes(max(-high, integer), -low, integer, step, budget)]))
    return Either(signs)


def _magnitudes(low: float, high: float, integer: bool, step: int, budget: Budget) -> Dfa:
    bounds = [_Bound(low, 1)] * (low > 0) + ([_Bound(high, -1)] if high < math.inf else [])

    def moves(state: _State) -> Iterator[tuple[int, int, _State]]:
        last, remainder, comparisons = state
        pairs = list(zip(bounds, comparisons, strict=True))
        budget.spend(20)
        if not integer and last in ("zero", "whole"):
            yield ord("."), ord("."), ("point", 0, tuple(b.after_point(c) for b, c in pairs))
        for digit in "0123456789" if last != "zero" else "":
            whole = "zero" if (last, digit) == ("start", "0") else "whole"
            kind = "fraction" if last in ("point", "fraction") else whole
            after = tuple(b.after_digit(c, digit) for b, c in pairs)
            yield ord(digit), ord(digit), (kind, (10 * remainder + int(digit)) % step, after)

    def accepts(state: _State) -> bool:
        last, remainder, comparisons = state
        complete = last not in ("start", "point") and remainder == 0
        return complete and all(map(_Bound.holds, bounds, comparisons))

    start: _State = "start", 0, ((0, 0, 0),) * len(bounds)
    return explore(start, moves, accepts, budget)[0]


class _Bound:
    """Compares a number with a bound, a digit at a time. `side` is 1 for a lower one, or -1."""

    def __init__(self, value: float, side: int) -> None:
        # From 2**53 on, a float's shortest spelling is another integer than the float itself.
        exact = Decimal(int(value) if value == int(value) else repr(value))
        self._whole, _, self._fraction = f"{exact:f}".partition(".")
        self._side = side

    def after_digit(self, comparison: _Comparison, digit: str) -> _Comparison:
        whole, place, sign = comparison
        if whole is None:
            sign = sign or _sign(digit, self._fraction[place : place + 1] or "0")
            return None, 0 if sign else min(place + 1, len(self._fraction)), sign
        if whole == len(self._whole):
            return whole, 0, 1
        return whole + 1, 0, sign or _sign(digit, self._whole[whole])

    def after_point(self, comparison: _Comparison) -> _Comparison:
        whole, place, sign = comparison
        return None, place, -1 if whole is not None and whole < len(self._whole) else sign

    def holds(self, comparison: _Comparison) -> bool:
        _, place, sign = self.after_point(comparison)
        return (sign or -(place < len(self._fraction))) * self._side >= 0


def _sign(digit: str, other: str) -> int:
    return (digit > other) - (digit < other)
