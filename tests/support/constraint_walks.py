"""Steps through a compiled constraint in NumPy, whether it is an automaton or a grammar."""

import json

import numpy as np
from support import tiny_text

from specjax._grammar.automaton import UNCOUNTED, Automaton
from specjax._grammar.matcher import Matcher

MERGES = [("b", "c"), ("b", "bc"), ("a", "b"), ("ab", "b"), ('"', ":"), ("Ġ", "t"), ("Ã", "©")]
MERGES += [('"', ","), ('",', "Ġ"), ('",Ġ', '"'), ("a", '"')]
VOCAB = 258 + len(MERGES)
PIECES = [b"", b"", *(bytes([byte]) for byte in range(256))]
PIECES += [b"bc", b"bbc", b"ab", b"abb", b'":', b" t", "é".encode(), b'",', b'", ', b'", "', b'a"']
# Structure is favoured, so that walks end.
_WEIGHTS = np.array([30.0 if piece[:1] in b'"]},\\' or len(piece) > 1 else 1.0 for piece in PIECES])


def write_tokenizer(folder, added=(), **config):
    """A byte-level tokenizer with a few longer tokens, and `added` ones from VOCAB on."""
    tiny_text.write_byte_level_tokenizer(folder, **config)
    layout = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = layout["model"]["vocab"]
    layout["model"]["merges"] = MERGES
    vocabulary |= {left + right: len(vocabulary) + i for i, (left, right) in enumerate(MERGES)}
    like = layout["added_tokens"][0] | {"special": False}
    layout["added_tokens"] += [like | dict(id=VOCAB + i, content=t) for i, t in enumerate(added)]
    (folder / "tokenizer.json").write_text(json.dumps(layout))
    return folder


class Walk:
    """`allowed` is bool [VOCAB], the tokens that may come next."""

    def __init__(self, constraint):
        self.tokens, self._constraint, self._state, self._spent = [], constraint, 0, 0
        if not isinstance(constraint, Automaton):
            self._matcher = Matcher(constraint, np.int32([0]), np.int32([tiny_text.EOS]), VOCAB)

    @property
    def allowed(self):
        own = self._constraint
        if not isinstance(own, Automaton):
            bits = self._matcher.mask(self.tokens).view(np.uint8)
            return np.unpackbits(bits, bitorder="little")[:VOCAB] > 0
        allowed = own.table[self._state] >= 0
        if own.counter:
            allowed &= (
                own.counter.costs[self._state] <= own.counter.limits[self._state] - self._spent
            )
        allowed = allowed[own.classes]
        allowed[tiny_text.EOS] = own.accepting[self._state]
        return allowed

    def push(self, token):
        self.tokens.append(int(token))
        if isinstance(own := self._constraint, Automaton):
            move = self._state, own.classes[token]
            self._state = own.table[move]
            counts = own.counter and own.counter.limits[self._state] != UNCOUNTED
            self._spent = self._spent + int(own.counter.costs[move]) if counts else 0


def accepts(constraint, text):
    walk = Walk(constraint)
    for token in tiny_text.byte_ids(text.encode()) if isinstance(text, str) else text:
        if not walk.allowed[token]:
            return False
        walk.push(token)
    return bool(walk.allowed[tiny_text.EOS])


def random_texts(constraint, count, longest=400):
    """The finished ones among so many random walks, none of which may reach a dead end."""
    random, texts = np.random.default_rng(0), []
    for _ in range(count):
        walk = Walk(constraint)
        for _ in range(longest):
            weights = np.cumsum(_WEIGHTS * walk.allowed)
            text = b"".join(PIECES[token] for token in walk.tokens)
            assert weights[-1], f"nothing may follow {text}"
            token = np.searchsorted(weights, random.random() * weights[-1], "right")
            if token == tiny_text.EOS:
                texts.append(text.decode())
                break
            walk.push(token)
    assert texts
    return texts
