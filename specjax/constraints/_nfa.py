"""From expressions to deterministic automata: Thompson's construction, then the subset one."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from specjax._grammar.automaton import MAX_STATES, NoAutomaton
from specjax.constraints._budget import Budget
from specjax.constraints._expression import (
    Characters,
    Concat,
    Dfa,
    Edge,
    Either,
    Expression,
    Ranges,
    Repeat,
    Subsequence,
)

State = TypeVar("State", bound=Hashable)


class Nfa:
    """An automaton over characters. It is built back to front, so that equal endings are shared."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.edges: list[list[Edge]] = []
        self.epsilons: list[list[int]] = []
        self._built: dict[tuple[Expression, int], int] = {}

    def new_state(self, *epsilons: int) -> int:
        self.budget.spend(4)
        self.edges.append([])
        self.epsilons.append(list(epsilons))
        return len(self.edges) - 1

    def build(self, expression: Expression, then: int) -> int:
        """The state from which `expression` leads to the state `then`."""
        self.budget.spend()
        if (expression, then) not in self._built:
            self._built[expression, then] = self._build(expression, then)
        return self._built[expression, then]

    def add_edges(self, state: int, ranges: Ranges, then: int) -> None:
        self.budget.spend(len(ranges))
        self.edges[state] += [(low, high, then) for low, high in ranges]

    def _build(self, expression: Expression, then: int) -> int:
        match expression:
            case str() if len(expression) == 1:
                return self._build(Characters(((ord(expression),) * 2,)), then)  # type: ignore[arg-type]
            case str() | Concat():
                for part in (expression if isinstance(expression, str) else expression.parts)[::-1]:
                    then = self.build(part, then)
                return then
            case Characters(ranges):
                state = self.new_state()
                self.add_edges(state, ranges, then)
                return state
            case Either(parts):
                return self.new_state(*[self.build(part, then) for part in parts])
            case Repeat():
                return self._repeat(expression, then)
            case Subsequence():
                return self._subsequence(expression, then)
            case Dfa(edges, accepting):
                states = [self.new_state(*[then] * accepts) for accepts in accepting]
                for state, row in zip(states, edges, strict=True):
                    for low, high, after in row:
                        self.add_edges(state, ((low, high),), states[after])
                return states[0] if states else self.new_state()
        raise TypeError(f"{type(expression).__name__} has no automaton over characters")

    def _repeat(self, repeat: Repeat, then: int) -> int:
        if repeat.most == 0:
            return then
        copies = max(repeat.least, 1) if repeat.most is None else repeat.most
        if copies > MAX_STATES:
            raise NoAutomaton(f"counting to {copies:,} is past the limit of {MAX_STATES:,} states")
        end = self.new_state(then)
        start = self.build(repeat.item, end)
        if repeat.most is None:
            self.epsilons[end].append(self.build(repeat.separator, start))
        for count in range(copies - 1, 0, -1):
            more = self.build(repeat.separator, start)
            start = self.build(repeat.item, self.new_state(more, *[then] * (count >= repeat.least)))
        return start if repeat.least else self.new_state(start, then)

    def _subsequence(self, of: Subsequence, then: int) -> int:
        """`rest[n]` is where the remaining parts start once n are written, counting up to `top`."""
        top = max(of.least, 1) if of.most is None else of.most
        rest = [self.new_state(*[then] * (count >= of.least)) for count in range(top + 1)]
        for part, required in zip(of.parts[::-1], of.required[::-1], strict=True):
            starts = [self.new_state(*[skipped] * (not required)) for skipped in rest]
            for count, start in enumerate(starts[: of.most]):
                written = self.build(part, rest[min(count + 1, top)])
                self.epsilons[start].append(self.build(of.separator if count else "", written))
            rest = starts
        return rest[0]

    def determinize(
        self, starts: Sequence[int], ends: Sequence[int]
    ) -> tuple[Dfa, list[frozenset[int]]]:
        """For the texts that reach all of `ends`; and the subset that each state stands for."""
        closures: dict[frozenset[int], frozenset[int]] = {}

        def moves(subset: frozenset[int]) -> Iterator[tuple[int, int, frozenset[int]]]:
            for low, high, states in self._disjoint([e for s in subset for e in self.edges[s]]):
                if states not in closures:
                    closures[states] = self._closure(states, ends)
                yield low, high, closures[states]

        return explore(self._closure(starts, ends), moves, frozenset(ends).issubset, self.budget)

    def _closure(self, states: Iterable[int], ends: Sequence[int]) -> frozenset[int]:
        seen, pending = set(), list(states)
        while pending:
            if (state := pending.pop()) not in seen:
                seen.add(state)
                pending += self.epsilons[state]
        self.budget.spend(len(seen))
        return frozenset(state for state in seen if self.edges[state] or state in ends)

    def _disjoint(self, edges: list[Edge]) -> Iterator[tuple[int, int, frozenset[int]]]:
        """Ranges that do not overlap, each with all the states that it leads to."""
        cuts = sorted({cut for low, high, _ in edges for cut in (low, high + 1)})
        index = {cut: i for i, cut in enumerate(cuts)}
        targets: list[list[int]] = [[] for _ in cuts[1:]]
        self.budget.spend(sum(index[high + 1] - index[low] for low, high, _ in edges))
        for low, high, state in edges:
            for states in targets[index[low] : index[high + 1]]:
                states.append(state)
        for (low, stop), states in zip(itertools.pairwise(cuts), targets, strict=True):
            if states:
                yield low, stop - 1, frozenset(states)


def intersect(expressions: Sequence[Expression], budget: Budget) -> Dfa:
    """Matches the texts that all of `expressions` match."""
    nfa = Nfa(budget)
    ends = [nfa.new_state() for _ in expressions]
    return nfa.determinize(list(map(nfa.build, expressions, ends)), ends)[0]


def explore(
    start: State,
    moves: Callable[[State], Iterable[tuple[int, int, State]]],
    accepts: Callable[[State], bool],
    budget: Budget,
) -> tuple[Dfa, list[State]]:
    """Numbers the states that `moves` reach from `start`, and drops those that cannot finish."""
    states, numbers = [start], {start: 0}
    edges: list[list[Edge]] = []
    for state in states:
        edges.append([])
        for low, high, after in moves(state):
            if numbers.setdefault(after, len(states)) == len(states):
                states.append(after)
            edges[-1].append((low, high, numbers[after]))
        budget.spend(8 + 2 * len(edges[-1]))
        if len(states) > MAX_STATES:
            raise NoAutomaton(f"it has more states than the limit of {MAX_STATES:,}")
    accepting = list(map(accepts, states))
    kept = sorted(distances([[to for *_, to in row] for row in edges], accepting))
    new = {old: number for number, old in enumerate(kept)}
    rows = [[(low, high, new[to]) for low, high, to in edges[old] if to in new] for old in kept]
    return Dfa(rows, [accepting[old] for old in kept]), [states[old] for old in kept]


def shortest_match(dfa: Dfa) -> float:
    """Its length, which is infinite if there is none."""
    return distances([[to for *_, to in row] for row in dfa.edges], dfa.accepting).get(0, math.inf)


def distances(successors: Sequence[Iterable[int]], goals: Sequence[bool]) -> dict[int, int]:
    """The fewest moves to a goal, for each state that can reach one."""
    sources: list[list[int]] = [[] for _ in successors]
    for state, row in enumerate(successors):
        for after in row:
            sources[after].append(state)
    order = [state for state, goal in enumerate(goals) if goal]
    found = dict.fromkeys(order, 0)
    for after in order:
        for state in sources[after]:
            if state not in found:
                found[state] = found[after] + 1
                order.append(state)
    return found
