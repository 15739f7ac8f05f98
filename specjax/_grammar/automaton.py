"""An automaton over tokens, as it is built on the host. `_constraint.py` has the round's form."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from specjax._util.checks import static_int

FORBIDDEN = -1  # the state after a token that is not allowed, and after any token below it

MAX_STATES = 1 << 14
MAX_CELLS = 1 << 24  # states times token classes
_MAX_TOKEN = (1 << 24) - 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """The token sequences that a request may emit, for the `constraint` argument of `generate`.

    It knows no EOS token: the call's `eos_token_ids` are allowed exactly where it accepts.
    Get one from `regex`, `json_schema` or `from_transitions`.
    """

    classes: np.ndarray  # int32 [V]: tokens that every state treats alike share a class
    table: np.ndarray  # int32 [S, C]: the next state, or FORBIDDEN. State 0 is the start.
    accepting: np.ndarray  # bool [S]
    dictates: np.ndarray  # int32 [S]: the first token of the text that must come next, or -1
    forces: bool = False  # whether a state that dictates a token allows no other

    def __repr__(self) -> str:
        states, classes = self.table.shape
        return f"Automaton({states} states, {classes} token classes)"

    @classmethod
    def from_transitions(
        cls, transitions: Mapping[int, Mapping[int, int]], accepting: Iterable[int]
    ) -> "Automaton":
        """From `{state: {token: next_state}}` and the states in which the output may end.

        State 0 is the start. A state with one way on dictates that token.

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
        dictates = np.full(states, -1, np.int32)
        for state, row in transitions.items():
            if len(row) == 1 and not accepts[state]:
                (dictates[state],) = row
        return cls(classes, table, accepts, dictates)


def _state(name: str, value: Any) -> int:
    return static_int(name, value, 0, MAX_STATES - 1)


def check_size(states: int, classes: int) -> None:
    if states * classes > MAX_CELLS:
        raise ValueError(
            f"the automaton is too large: {states} states by {classes} or more token classes "
            f"is past the limit of {MAX_CELLS:,} table entries"
        )


def forcing(automaton: Automaton) -> Automaton:
    """The automaton in which a state that dictates a token allows only that one.

    Forcing is done in the table so that the output cannot depend on how much of a graft is run.
    """
    (states,) = np.nonzero(automaton.dictates >= 0)
    tokens, kinds = np.unique(automaton.dictates[states], return_inverse=True)
    first = automaton.table.shape[1]
    check_size(len(automaton.table), first + len(tokens))
    table = np.hstack([automaton.table, automaton.table[:, automaton.classes[tokens]]])
    after = table[states, first + kinds]
    table[states] = FORBIDDEN
    table[states, first + kinds] = after
    classes = automaton.classes.copy()
    classes[tokens] = first + np.arange(len(tokens))
    return dataclasses.replace(automaton, classes=classes, table=table, forces=True)
