"""The bytes that each of a tokenizer's tokens stands for."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

from specjax._checkpoint.files import Checkpoint
from specjax._grammar.thinking import Thinking
from specjax.text._tokenizer import Tokenizer

_LONGEST_WORD = 64  # bytes
_TURN_START = 3  # tokens, as in `<|im_start|>assistant` and a line break


class Vocabulary:
    """`pieces[token]` is a token's bytes; empty for a special token, which is never text."""

    def __init__(
        self, name: str, revision: str | None, tokenizer: Tokenizer, pieces: list[bytes]
    ) -> None:
        self.pieces = pieces
        self._source, self.tokenizer = (name, revision), tokenizer
        self._tokens = {piece: token for token, piece in enumerate(pieces) if piece}

    def __reduce__(self) -> tuple[Any, ...]:
        return read_vocabulary, self._source  # A compiled chat template cannot be pickled.

    def first_token(self, text: bytes) -> int:
        """The token that a model is likeliest to begin `text` with, in mid-output; or -1."""
        # Start with a line break, so that the tokenizer's prefix space does not join `text`.
        before = b""
        for token in self.tokenizer.encode("\n" + text.decode(errors="ignore")):
            piece = self.pieces[token]
            if before.endswith(b"\n") and piece and text.startswith(piece):
                return token
            if b"\n" in before:
                break
            before += piece
        # The text begins inside a character, or merges with the line break.
        prefixes = (text[:end] for end in range(len(text), 0, -1))
        return next((self._tokens[prefix] for prefix in prefixes if prefix in self._tokens), -1)

    def tokenize(self, text: bytes) -> list[int]:
        """As the middle of an output, up to any byte that no token writes."""
        tokens = []
        while text and (token := self.first_token(text[:_LONGEST_WORD])) >= 0:
            tokens.append(token)
            text = text[len(self.pieces[token]) :]
        return tokens

    @functools.cached_property
    def thinking(self) -> Thinking | None:
        """None unless the tags around thinking are tokens of their own."""
        if (tags := self.tokenizer._thinking_tags) is None:
            return None
        opening, closing = (self.tokenizer._added[tag] for tag in tags)
        breaks = self._tokens.get(b"\n", -1), self._tokens.get(b"\n\n", -1)
        return Thinking(opening, closing, *breaks, self._turn_start(opening))

    def _turn_start(self, opening: int) -> tuple[int, ...]:
        """What the chat template ends every prompt with, before any tag that it opens itself."""
        try:
            chats = [self.tokenizer.encode_chat([{"role": "user", "content": c}]) for c in "a1"]
        except ValueError:  # There is no template, or none that renders this.
            return ()
        pairs = zip(*map(reversed, chats), strict=False)
        ending = [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
        ending = ending[: ending.index(opening)] if opening in ending else ending
        return tuple(ending[-_TURN_START:])


def read_vocabulary(name: str | os.PathLike[str], revision: str | None = None) -> Vocabulary:
    checkpoint = Checkpoint(name, revision)
    file = checkpoint.gguf.path if checkpoint.gguf else checkpoint.required_file("tokenizer.json")
    return _read(os.fspath(name), revision, file, file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=4)
def _read(name: str, revision: str | None, file: Path, modified: int) -> Vocabulary:
    """`modified` is there for the cache, so that a file that has changed is read again."""
    checkpoint = Checkpoint(name, revision)
    tokenizer, layout = Tokenizer(checkpoint), checkpoint.json("tokenizer.json") or {}
    known = layout["model"]["vocab"]
    ids = known.values() if isinstance(known, dict) else range(len(known))
    tokens = range(1 + max([*ids, *tokenizer._added.values()]))
    pieces = [b"" if t in tokenizer._special else tokenizer.token_bytes(t) for t in tokens]
    return Vocabulary(name, revision, tokenizer, pieces)
