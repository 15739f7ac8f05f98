"""An incremental detokenizer."""

from specjax.text._tokenizer import FALLBACK_BYTE, Tokenizer


class TextStream:
    """Gives pieces of text that hold whole characters and join to `tokenizer.decode(tokens)`.

    It takes one token at a time, so the pieces do not depend on how rounds grouped the tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoders treat the start of a text specially (they drop its space), so the tokens of the
        # last piece are decoded again in front of the held ones.
        self._shown: list[int] = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that is final once this token is added. It may be empty."""
        spelling = self._tokenizer._spelling(token)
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
        return self._release(self.pending_text())

    def pending_text(self) -> str:
        """What `flush` would give now. Later tokens may change it."""
        if not self._held:
            return ""
        decode = self._tokenizer.decode
        return decode(self._shown + self._held)[len(decode(self._shown)) :]

    def _release(self, text: str) -> str:
        self._shown, self._held = self._held, []
        return text
