"""From an automaton over bytes to one over tokens."""

import functools
import string

import numpy as np

from specjax._grammar.automaton import FORBIDDEN, Automaton, check_size
from specjax.constraints._byte_automaton import ByteAutomaton
from specjax.constraints._vocabulary import Vocabulary

_LOOKAHEAD = 32  # bytes of text that decide which token it begins with
# Where several bytes may follow, the guessed continuation uses the first allowed one of these.
_USUAL = (string.ascii_lowercase + "123456789" + string.ascii_uppercase + ",").encode()
_GUESSES = np.array([*_USUAL, *(byte for byte in range(256) if byte not in _USUAL)])


def lift(source: ByteAutomaton, vocabulary: Vocabulary) -> Automaton:
    """Allows a token wherever its bytes are allowed and an accepting state stays within reach."""
    classes, table = _token_classes(source.table, vocabulary.pieces)
    alive = _can_finish(table, source.accepting)
    if not alive[0]:
        raise ValueError("the constraint matches no text that this model's tokens can write")
    table = np.where((table >= 0) & alive[table], table, FORBIDDEN).astype(np.int32)
    jump_tokens = _jump_forward_tokens(source, vocabulary)
    allowed = (jump_tokens >= 0) & (table[np.arange(len(table)), classes[jump_tokens]] >= 0)
    return Automaton(classes, table, source.accepting, np.where(allowed, jump_tokens, -1))


def _token_classes(table: np.ndarray, pieces: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Each token's class [V], and the next state [S, C].

    A text's effect is the state that it leads to from every state. Few effects are distinct, so
    each is extended by each kind of byte just once, where trying tokens in turn would take S x V.
    """
    states = len(table)
    columns: dict[bytes, int] = {}
    kind_of = bytes(columns.setdefault(column.tobytes(), len(columns)) for column in table.T)
    # The extra entry is the one that -1 indexes, which keeps a dead state dead.
    moves = [np.append(np.frombuffer(column, np.int16), np.int16(-1)) for column in columns]

    nowhere, empty = 0, 1
    effects = [np.full(states, -1, np.int16).tobytes(), np.arange(states, dtype=np.int16).tobytes()]
    numbers = {effect: number for number, effect in enumerate(effects)}

    @functools.cache
    def extend(number: int, kind: int) -> int:
        effect = moves[kind].take(np.frombuffer(effects[number], np.int16)).tobytes()
        if numbers.setdefault(effect, len(effects)) == len(effects):
            effects.append(effect)
            check_size(states, len(effects))
        return numbers[effect]

    found = [
        functools.reduce(extend, piece.translate(kind_of), empty) if piece else nowhere
        for piece in pieces
    ]
    used, classes = np.unique(found, return_inverse=True)
    after = np.stack([np.frombuffer(effects[number], np.int16) for number in used], 1)
    return classes.astype(np.int32), after


def _can_finish(table: np.ndarray, accepting: np.ndarray) -> np.ndarray:
    """bool [S]: the states that can reach an accepting one. A vocabulary may lack some bytes."""
    sources: list[list[int]] = [[] for _ in table]
    for state, row in enumerate(table):
        for after in set(row[row >= 0].tolist()):
            sources[after].append(state)
    alive, pending = accepting.copy(), np.flatnonzero(accepting).tolist()
    while pending:
        for state in sources[pending.pop()]:
            if not alive[state]:
                alive[state] = True
                pending.append(state)
    return alive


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
