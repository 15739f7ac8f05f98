"""An automaton over tokens, as it is built on the host. `constraint.py` has the round's form."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from specjax._grammar.matcher import Grammar
from specjax._grammar.thinking import Phase, Thinking
from specjax._util.checks import static_int

FORBIDDEN = -1  # the state after a token that is not allowed, and after any token below it

MAX_STATES = 1 << 14
MAX_CELLS = 1 << 24  # states times token classes
MAX_COST = (1 << 12) - 1
UNCOUNTED = (1 << 31) - 1  # the limit of a state that is in no string with a `maxLength`
_MAX_TOKEN = (1 << 24) - 1


class NoAutomaton(ValueError):
    """No automaton within the limits holds the constraint."""


class Counter(NamedTuple):
    """Bounds the length of strings, which would take states for each of their characters.

    While a request is in such a string, the costs of its tokens may add up to the state's limit.
    """

    costs: np.ndarray  # int16 [S, C]: the characters that a token adds, at most MAX_COST
    limits: np.ndarray  # int32 [S]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """The token sequences that a request may emit, for the `constraint` argument of `generate`.

    It knows no EOS token: the call's `eos_token_ids` are allowed exactly where it accepts.
    Get one from `regex`, `json_schema` or `from_transitions`.
    """

    classes: np.ndarray  # int32 [V]: tokens that every state treats alike share a class
    table: np.ndarray  # int32 [S, C]: the next state, or FORBIDDEN. State 0 is the start.
    accepting: np.ndarray  # bool [S]
    jump_tokens: np.ndarray  # int32 [S]: the first token of the text that must come next, or -1
    forces: bool = False  # whether a state with a jump-forward token allows no other
    counter: Counter | None = None
    thinking: Thinking | None = None  # if given, the last states are its phases from 1 on
    unbounded: Grammar | None = None  # for any JSON: used wherever a loop runs on the host

    def __repr__(self) -> str:
        states, classes = self.table.shape
        return f"Automaton({states} states, {classes} token classes)"

    @classmethod
    def from_transitions(
        cls, transitions: Mapping[int, Mapping[int, int]], accepting: Iterable[int]
    ) -> "Automaton":
        """From `{state: {token: next_state}}` and the states in which the output may end.

        State 0 is the start. Where only one token may follow, it is a jump-forward token.

        >>> Automaton.from_transitions({0: {5: 1}, 1: {6: 1, 7: 1}}, accepting=[1])  # 5 (6|7)*
        Automaton(2 states, 3 token classes)
        """
        if not isinstance(transitions, Mapping) or not all(
            isinstance(row, Mapping) for row in transitions.values()
        ):
            raise TypeError("transitions must have the form {state: {token: next_state}}")
        columns: dict[int, dict[int, int]] = {}
        final = [_state("an accepting state", state) for state in accepting]
        states = 1 + max([0, *final, *(_state("a state", state) for state in transitions)])
        for state, row in transitions.items():
            for token, after in row.items():
                static_int(f"a token of transitions[{state}]", token, 0, _MAX_TOKEN)
                states = max(states, 1 + _state(f"transitions[{state}][{token}]", after))
                columns.setdefault(token, {})[state] = after

        kinds: dict[frozenset[tuple[int, int]], int] = {frozenset(): 0}
        classes = np.zeros(max(columns, default=0) + 1, np.int32)
        for token, column in columns.items():
            classes[token] = kinds.setdefault(frozenset(column.items()), len(kinds))
        check_size(states, len(kinds))
        table = np.full((states, len(kinds)), FORBIDDEN, np.int32)
        for moves, kind in kinds.items():
            for state, after in moves:
                table[state, kind] = after

        accepts = np.isin(np.arange(states), final)
        jump_tokens = np.full(states, -1, np.int32)
        for state, row in transitions.items():
            if len(row) == 1 and not accepts[state]:
                (jump_tokens[state],) = row
        return cls(classes, table, accepts, jump_tokens)


def _state(name: str, value: Any) -> int:
    return static_int(name, value, 0, MAX_STATES - 1)


def check_size(states: int, classes: int) -> None:
    if states * classes > MAX_CELLS:
        raise NoAutomaton(
            f"the automaton is too large: {states} states by {classes} or more token classes "
            f"is past the limit of {MAX_CELLS:,} table entries"
        )


def forcing(automaton: Automaton) -> Automaton:
    """The automaton in which a state with a jump-forward token allows only that one.

    It is done in the table, so that the output cannot depend on how many of those tokens are run.
    """
    (states,) = np.nonzero(automaton.jump_tokens >= 0)
    tokens = automaton.jump_tokens[states]
    automaton = _with_own_classes(automaton, np.unique(tokens))
    table, kinds = automaton.table, automaton.classes[tokens]
    after = table[states, kinds]
    table[states] = FORBIDDEN
    table[states, kinds] = after
    return dataclasses.replace(automaton, forces=True)


def after_thinking(automaton: Automaton, thinking: Thinking) -> Automaton:
    """With a state for each phase before the answer. State 0 is still where the answer starts."""
    tokens = {token for phase in Phase for token in thinking.moves(phase)}
    automaton = _with_own_classes(automaton, np.array(sorted(tokens)))
    first = len(automaton.table)
    state_of = [0, *range(first, first + len(Phase) - 1)]
    # Each new state begins as a copy of state 0.
    rows, free = np.append(np.arange(first), [0] * (len(Phase) - 1)), state_of[Phase.THINKING]
    table, accepting = automaton.table[rows], automaton.accepting[rows]
    table[free], accepting[free] = free, False
    counter = automaton.counter and Counter(*(field[rows] for field in automaton.counter))
    for phase in Phase:
        for token, after in thinking.moves(phase).items():
            table[state_of[phase], automaton.classes[token]] = state_of[after]
    return dataclasses.replace(
        automaton,
        table=table,
        accepting=accepting,
        jump_tokens=np.append(automaton.jump_tokens, np.full(len(Phase) - 1, -1, np.int32)),
        counter=counter,
        thinking=thinking,
    )


def _with_own_classes(automaton: Automaton, tokens: np.ndarray) -> Automaton:
    """The same automaton in new arrays, where each of `tokens` is alone in its class."""
    states, first = automaton.table.shape
    check_size(states, first + len(tokens))
    columns = np.append(np.arange(first), automaton.classes[tokens])
    classes, counter = automaton.classes.copy(), automaton.counter
    classes[tokens] = first + np.arange(len(tokens))
    counter = counter and Counter(counter.costs[:, columns], counter.limits)
    table = automaton.table[:, columns]
    return dataclasses.replace(automaton, classes=classes, table=table, counter=counter)
