"""One request's text: what follows its prompt, up to an EOS or its first stop string."""

from collections.abc import Collection, Sequence
from typing import Any

from specjax.text._stream import TextStream
from specjax.text._tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800


class Answer:
    """Matches stop strings a token at a time, so it stops where plain decoding would.

    Attributes:
        tokens: those taken so far. Once `stopped`, the last is the one that ended the answer.
        stopped: whether a stop string or an EOS has ended it.
        at_eos: whether that was an EOS, whose own text is never shown.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        eos_token_ids: Collection[int] = (),
        skip_special_tokens: bool = True,
        keep: Collection[int] = (),
    ) -> None:
        self.tokens: list[int] = []
        self.stopped = self.at_eos = False
        self._stream = TextStream(tokenizer, prompt, skip_special_tokens, keep)
        self._eos = eos_token_ids
        self._held = ""
        # A skipped special token that a stop string names is searched for as a lone surrogate,
        # which no text has, and is removed from what is shown.
        named = tokenizer._special_tokens_in(stops) if skip_special_tokens and stops else {}
        named = {token: text for token, text in named.items() if token not in keep}
        self._marks = {token: chr(_FIRST_SURROGATE + i) for i, token in enumerate(named)}
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        marked = list(stops)
        for token in sorted(named, key=lambda token: -len(named[token])):
            marked = [stop.replace(named[token], self._marks[token]) for stop in marked]
        self._stops = {*stops, *marked}

    def push(self, token: int) -> str:
        """The text that can now be shown, which may be none."""
        if self.stopped:
            return ""
        self.tokens.append(token)
        self.at_eos = token in self._eos
        if token in self._marks:
            new = self._stream.flush() + self._marks[token]
        else:
            new = self._stream.flush() if self.at_eos else self._stream.push(token)
        return self._before_stop(self._held + new).translate(self._unmark)

    def stops_at(self, token: int) -> bool:
        self.push(token)
        return self.stopped

    def flush(self) -> str:
        """What is still held when the request ends."""
        held, self._held = self._held, ""
        return "" if self.stopped else held.translate(self._unmark) + self._stream.flush()

    def _before_stop(self, text: str) -> str:
        """The part of `text` that can no longer become a stop string. The rest is held."""
        self.stopped = self.at_eos
        if not self._stops:
            return text
        # Search the text that the detokenizer still holds too: Llama 2's newline is a held byte.
        whole = text + self._stream.pending_text()
        starts = [whole.index(stop) for stop in self._stops if stop in whole]
        if starts or self.at_eos:
            self.stopped = True
            return whole[: min(starts, default=None)]
        shown = next(i for i in range(len(text) + 1) if self._begins_a_stop(text[i:]))
        self._held = text[shown:]
        return text[:shown]

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


def parse_batch_stops(stop: Any, batch: int) -> list[tuple[str, ...]]:
    """Each request's stop strings. `stop` is shared by all requests, or has a list for each."""
    if not (isinstance(stop, list | tuple) and any(isinstance(s, list | tuple) for s in stop)):
        return [parse_stop_strings(stop)] * batch
    if len(stop) != batch:
        raise ValueError(f"stop must have a list for each of {batch} prompts, got {len(stop)}")
    return [parse_stop_strings(own) for own in stop]


def parse_stop_strings(stop: str | Sequence[str]) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
    for text in stops:
        if not text:
            raise ValueError("a stop string must not be empty")
        # Half a character decodes as U+FFFD, so that would match in the middle of any emoji.
        if any(letter == "\ufffd" or "\ud800" <= letter <= "\udfff" for letter in text):
            raise ValueError(f"a stop string must be valid UTF-8 without U+FFFD, got {text!a}")
    return tuple(stops)
