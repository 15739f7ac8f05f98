"""From an automaton over bytes to one over tokens."""

import functools
import string

import numpy as np

from specjax._grammar.automaton import (
    FORBIDDEN,
    MAX_COST,
    UNCOUNTED,
    Automaton,
    Counter,
    check_size,
)
from specjax.constraints._budget import Budget
from specjax.constraints._byte_automaton import ByteAutomaton
from specjax.constraints._nfa import distances
from specjax.constraints._vocabulary import Vocabulary

_LOOKAHEAD = 32  # bytes of text that decide which token it begins with
# Where several bytes may follow, the guessed continuation uses the first allowed one of these.
_USUAL = (string.ascii_lowercase + "123456789" + string.ascii_uppercase + ",").encode()
_GUESSES = np.array([*_USUAL, *(byte for byte in range(256) if byte not in _USUAL)])

# A text's effect on one state is packed into an int32: the next state, whether the text has left a
# counted string, and its cost.
_STATE, _LEFT, _COST_SHIFT = (1 << 15) - 1, 1 << 15, 16
_CELLS_A_STEP = 400  # that NumPy gets through while Python takes one step


def lift(source: ByteAutomaton, vocabulary: Vocabulary, budget: Budget) -> Automaton:
    """Allows a token wherever its bytes are allowed and an accepting state stays within reach."""
    classes, effects = _token_classes(source, vocabulary.pieces, budget)
    table = effects & _STATE
    # The state past the last is the dead one. A vocabulary may lack some bytes.
    successors = [np.unique(row).tolist() for row in table]
    alive = np.zeros(len(table) + 1, bool)
    alive[list(distances([*successors, []], source.accepting.tolist()))] = True
    if not alive[0]:
        raise ValueError("the constraint matches no text that this model's tokens can write")
    table = np.where(alive[table], table, FORBIDDEN).astype(np.int32)
    jump_tokens = _jump_forward_tokens(source, vocabulary)
    allowed = (jump_tokens >= 0) & (table[np.arange(len(table)), classes[jump_tokens]] >= 0)
    counter = Counter((effects >> _COST_SHIFT).astype(np.int16), source.limits)
    return Automaton(
        classes,
        table,
        source.accepting,
        np.where(allowed, jump_tokens, -1),
        counter=counter if (source.limits != UNCOUNTED).any() else None,
    )


def _token_classes(
    source: ByteAutomaton, pieces: list[bytes], budget: Budget
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's class [V], and each class's effect on each state [S, C].

    Few effects are distinct, so each is extended by each kind of byte just once, where trying
    tokens in turn would take S x V.
    """
    dead = len(source.table)
    limits = np.append(source.limits, [UNCOUNTED])
    counted, limits = limits != UNCOUNTED, np.minimum(limits, MAX_COST)
    counts = bool(counted.any())
    after = np.vstack([np.where(source.table < 0, dead, source.table), np.full(256, dead)])
    leaves = counted[:, None] & ~counted[after]
    moves = after | leaves * _LEFT | np.pad(source.costs, [(0, 1), (0, 0)]) << _COST_SHIFT
    columns: dict[bytes, int] = {}
    kind_of = bytes(
        columns.setdefault(column.tobytes(), len(columns)) for column in moves.astype(np.int32).T
    )
    kinds = [np.frombuffer(column, np.int32) for column in columns]

    # An effect lists only the states that the text is allowed in, then what it does to each.
    nowhere, empty = 0, 1
    effects = [b"", np.tile(np.arange(dead, dtype=np.int32), 2).tobytes()]
    numbers = {effect: number for number, effect in enumerate(effects)}
    stored = 0

    @functools.cache
    def extend(number: int, kind: int) -> int:
        nonlocal stored
        starts, before = np.frombuffer(effects[number], np.int32).reshape(2, -1)
        budget.spend(8 + 8 * counts + len(starts) // _CELLS_A_STEP * (1 + 2 * counts))
        moved = kinds[kind].take(before & _STATE if counts else before)
        state = moved & _STATE
        allowed = state != dead
        if counts:
            moved = moved + (before & ~_STATE)
            # There is one counter, so no token may reach from one counted string into another.
            allowed &= ~counted[state] | (
                (before & _LEFT == 0) & (moved >> _COST_SHIFT <= limits[state])
            )
        effect = starts[allowed].tobytes() + moved[allowed].tobytes()
        if numbers.setdefault(effect, len(effects)) == len(effects):
            effects.append(effect)
            stored += len(effect) // 8
            check_size(dead, stored // dead)
        return numbers[effect]

    found = [
        functools.reduce(extend, piece.translate(kind_of), empty) if piece else nowhere
        for piece in pieces
    ]
    used, classes = np.unique(found, return_inverse=True)
    check_size(dead, len(used))
    table = np.full((len(used), dead), dead, np.int32)
    for row, number in zip(table, used, strict=True):
        starts, moved = np.frombuffer(effects[number], np.int32).reshape(2, -1)
        row[starts] = moved
    return classes.astype(np.int32), np.ascontiguousarray(table.T)


def _jump_forward_tokens(source: ByteAutomaton, vocabulary: Vocabulary) -> np.ndarray:
    """int32 [S]: the token that each state's fixed text begins with, or -1.

    The end of a fixed text may belong in one token with what follows, as the space does in
    `"done": true`. So the text is tokenized with a guess at what follows, and a token that reaches
    into the guess is not used for jump-forward.
    """
    is_open = source.table >= 0
    fixed = ((is_open.sum(1) == 1) & ~source.accepting).tolist()
    byte = _GUESSES[is_open[:, _GUESSES].argmax(1)]
    after = source.table[np.arange(len(byte)), byte].tolist()
    first_token = functools.cache(vocabulary.first_token)

    jump_tokens = np.full(len(byte), -1, np.int32)
    for start in np.flatnonzero(fixed):
        path = [start]
        while len(path) <= _LOOKAHEAD and after[path[-1]] >= 0:
            path.append(after[path[-1]])
        token = first_token(bytes(byte[path[:-1]].tolist()))
        if token >= 0 and all(fixed[state] for state in path[: len(vocabulary.pieces[token])]):
            jump_tokens[start] = token
    return jump_tokens
