"""One request's text, up to its first stop string."""

from collections.abc import Sequence
from typing import Any

from specjax.text._stream import TextStream
from specjax.text._tokenizer import Tokenizer


class Answer:
    """Matches stop strings a token at a time, so it stops where plain decoding would.

    Attributes:
        tokens: those taken so far. Once `stopped`, the last is the one that completed the string.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.tokens: list[int] = []
        self.stopped = False
        self._stream = TextStream(tokenizer)
        self._stops = stops
        self._held = ""

    def push(self, token: int) -> str:
        """The text that can now be shown, which may be none."""
        if self.stopped:
            return ""
        self.tokens.append(token)
        text = self._held + self._stream.push(token)
        if not self._stops:
            return text
        # Search the text that the detokenizer still holds too: Llama 2's newline is a held byte.
        whole = text + self._stream.pending_text()
        if starts := [whole.index(stop) for stop in self._stops if stop in whole]:
            self.stopped = True
            return whole[: min(starts)]
        shown = next(i for i in range(len(text) + 1) if self._begins_a_stop(text[i:]))
        self._held = text[shown:]
        return text[:shown]

    def stops_at(self, token: int) -> bool:
        self.push(token)
        return self.stopped

    def flush(self) -> str:
        """What is still held when the request ends."""
        held, self._held = self._held, ""
        return "" if self.stopped else held + self._stream.flush()

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


def parse_batch_stops(stop: Any, batch: int, tokenizer: Tokenizer) -> list[tuple[str, ...]]:
    """Each request's stop strings. `stop` is shared by all requests, or has a list for each."""
    if not (isinstance(stop, list | tuple) and any(isinstance(s, list | tuple) for s in stop)):
        return [parse_stop_strings(stop, tokenizer)] * batch
    if len(stop) != batch:
        raise ValueError(f"stop must have a list for each of {batch} prompts, got {len(stop)}")
    return [parse_stop_strings(own, tokenizer) for own in stop]


def parse_stop_strings(stop: str | Sequence[str], tokenizer: Tokenizer) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
    for text in stops:
        if not text:
            raise ValueError("a stop string must not be empty")
        # Half a character decodes as U+FFFD, so that would match in the middle of any emoji.
        if any(letter == "\ufffd" or "\ud800" <= letter <= "\udfff" for letter in text):
            raise ValueError(f"a stop string must be valid UTF-8 without U+FFFD, got {text!a}")
        if special := tokenizer.special_token_in(text):
            raise ValueError(
                f"the stop string {text!r} can never match: {special} is a special token, which "
                "has no text; give its id in stop_sequences or eos_token_ids"
            )
    return tuple(stops)
