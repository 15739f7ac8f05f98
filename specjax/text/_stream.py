"""An incremental detokenizer."""

from collections.abc import Collection, Sequence

from specjax.text._token_bytes import FALLBACK_BYTE
from specjax.text._tokenizer import Tokenizer


class TextStream:
    """Gives pieces of text that hold whole characters, and join to what follows the prompt's text.

    It takes one token at a time, so the pieces do not depend on how rounds grouped the tokens.
    The special tokens in `keep` are never skipped.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        skip_special_tokens: bool = True,
        keep: Collection[int] = (),
    ) -> None:
        self._tokenizer, self._skip, self._keep = tokenizer, skip_special_tokens, keep
        # Decoders treat the start of a text specially (they drop its space), so the tokens of the
        # last piece are decoded again in front of the held ones.
        self._shown = self._end_of(prompt)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that is final once this token is added. It may be empty."""
        spelling = self._spelling(token)
        if spelling is None:
            return ""
        self._held.append(token)
        # One bad byte turns a whole run of fallback bytes into U+FFFD, so wait for the run's end.
        if FALLBACK_BYTE.fullmatch(spelling):
            return ""
        text = self.pending_text()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        return self._release(text)

    def flush(self) -> str:
        """What is still held when the request ends; an unfinished character reads as U+FFFD."""
        return self._release(self.pending_text()) if self._held else ""

    def pending_text(self) -> str:
        """What `flush` would give now. Later tokens may change it."""
        if not self._held:
            return ""
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]

    def _release(self, text: str) -> str:
        self._shown, self._held = self._held, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([*filter(self._spelling, tokens)], skip_special_tokens=False)

    def _spelling(self, token: int) -> str | None:
        return self._tokenizer._spelling(token, self._skip and token not in self._keep)

    def _end_of(self, prompt: Sequence[int]) -> list[int]:
        """Its last token with text, but no fallback byte: a bad one after it would spoil it."""
        for token in map(int, reversed(prompt)):
            spelling = self._spelling(token)
            if spelling and not FALLBACK_BYTE.fullmatch(spelling):
                return [token]
        return [*map(int, prompt)]
