"""A deterministic automaton over the UTF-8 bytes of an expression."""

import collections
import functools
import itertools
from typing import NamedTuple

import numpy as np

from specjax._grammar.automaton import MAX_COST, UNCOUNTED, NoAutomaton
from specjax.constraints._budget import Budget
from specjax.constraints._expression import Expression, JsonString, Ranges, clip, complement, union
from specjax.constraints._nfa import Nfa

_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_UNESCAPED = complement(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
JSON_CHARACTERS = union([*_UNESCAPED, *((ord(c), ord(c)) for c in _ESCAPES)])  # those we write

# For each number of continuation bytes: the code points, and the lead byte's high bits.
_UTF8 = ((0, 0x7F, 0), (0x80, 0x7FF, 0xC0), (0x800, 0xFFFF, 0xE0), (0x10000, 0x10FFFF, 0xF0))


class ByteAutomaton(NamedTuple):
    """State 0 is the start. `costs` and `limits` are as in `Automaton`."""

    table: np.ndarray  # int32 [S, 256]: the next state, or -1
    accepting: np.ndarray  # bool [S]
    costs: np.ndarray  # int32 [S, 256]
    limits: np.ndarray  # int32 [S]


class AmbiguousLength(NoAutomaton):
    """One counter cannot serve, because a text may be in either of two strings."""


def determinize(expression: Expression, budget: Budget) -> ByteAutomaton:
    nfa = _ByteNfa(budget)
    end = nfa.new_state()
    dfa, subsets = nfa.determinize([nfa.build(expression, end)], [end])
    if not subsets:
        raise ValueError("the constraint matches no text")
    table = np.full((len(subsets), 256), -1, np.int32)
    for row, edges in zip(table, dfa.edges, strict=True):
        for low, high, after in edges:
            row[low : high + 1] = after
    places = [{nfa.places[state] for state in subset} for subset in subsets]
    if any(len(place) > 1 for place in places):
        raise AmbiguousLength("strings with different limits on their length can begin alike")
    limits, boundaries = np.array([place.pop() for place in places], np.int32).T
    return ByteAutomaton(table, np.array(dfa.accepting), _costs(table, limits, boundaries), limits)


def _costs(table: np.ndarray, limits: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """How many characters each byte adds to the shortest string that can still be written.

    Characters that a pattern still needs are thus paid for ahead, and a string can always end.
    """
    counted = np.append(limits != UNCOUNTED, False)
    inside = counted[table]
    begins_character = boundaries[:, None] * inside
    sources = collections.defaultdict(list)
    for state in np.flatnonzero(counted).tolist():
        for after in set(table[state].tolist()) - {-1}:
            sources[after if counted[after] else -1].append(state)
    # A breadth-first search back from the closing quotes. Continuation bytes cost nothing.
    needed, pending = {}, collections.deque((state, 0) for state in sources[-1])
    while pending:
        after, count = pending.popleft()
        if after not in needed:
            needed[after] = count
            for state in sources[after]:
                push = pending.append if boundaries[state] else pending.appendleft
                push((state, count + int(boundaries[state])))
    shortest = np.array([needed.get(state, 0) for state in range(len(counted))], np.int32)
    costs = np.where(inside, begins_character + shortest[table] - shortest[:-1, None], 0)
    if costs.max() > MAX_COST:
        raise NoAutomaton(f"a string with a 'maxLength' needs over {MAX_COST:,} characters")
    return costs


class _ByteNfa(Nfa):
    """`places[state]` is the limit on its string's length, and whether it is between characters."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.places: list[tuple[int, bool]] = []
        self._limit = UNCOUNTED
        self._continuations: dict[tuple[Ranges, int, int], int] = {}

    def new_state(self, *epsilons: int) -> int:
        self.places.append((self._limit, False))
        return super().new_state(*epsilons)

    def add_edges(self, state: int, ranges: Ranges, then: int) -> None:
        super().add_edges(state, clip(ranges, 0, 0x7F), then)
        if ranges and ranges[-1][1] > 0x7F:
            for following, (low, high, lead) in enumerate(_UTF8[1:], 1):
                self._add_bytes(state, clip(ranges, low, high), lead, following, then)

    def _add_bytes(self, state: int, ranges: Ranges, base: int, following: int, then: int) -> None:
        """Edges for the byte that has `following` more after it in the same character."""
        self.budget.spend(len(ranges))
        for low, high, rest in _split(ranges, following):
            if following and (rest, following, then) not in self._continuations:
                self._continuations[rest, following, then] = after = self.new_state()
                self._add_bytes(after, rest, 0x80, following - 1, then)
            after = self._continuations[rest, following, then] if following else then
            self.edges[state].append((base + low, base + high, after))

    def _build(self, expression: Expression, then: int) -> int:
        if not isinstance(expression, JsonString):
            return super()._build(expression, then)
        value, most = expression.value, expression.max_length
        self._limit = UNCOUNTED if most is None else min(most, UNCOUNTED)
        states = [self.new_state() for _ in value.edges]
        for state, row, accepts in zip(states, value.edges, value.accepting, strict=True):
            self.places[state] = self._limit, self._limit != UNCOUNTED
            self.add_edges(state, ((0x22, 0x22),) * accepts, then)
            for low, high, after in row:
                self.add_edges(state, clip(_UNESCAPED, low, high), states[after])
                escapes = [escape for c, escape in _ESCAPES.items() if low <= ord(c) <= high]
                for escape in escapes:
                    self.add_edges(state, ((0x5C, 0x5C),), self.build(escape[1], states[after]))
        self._limit = UNCOUNTED
        # Not `build`, which would share this quote's state with that of an escaped one.
        start = self.new_state()
        self.edges[start] += [(0x22, 0x22, first) for first in states[:1]]
        return start


@functools.lru_cache(maxsize=4096)
def _split(ranges: Ranges, following: int) -> list[tuple[int, int, Ranges]]:
    """Runs of a byte's values, each with what the `following` bytes may then encode."""
    size = 64**following

    def rest(value: int) -> Ranges:
        first = value * size
        return tuple((a - first, b - first) for a, b in clip(ranges, first, first + size - 1))

    values = range(ranges[0][0] // size, ranges[-1][1] // size + 1) if ranges else ()
    runs = [(inside, list(run)) for inside, run in itertools.groupby(values, rest) if inside]
    return [(run[0], run[-1], inside) for inside, run in runs]
