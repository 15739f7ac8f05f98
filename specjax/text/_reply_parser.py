"""From one request's tokens to its reply, a token at a time."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from specjax.text._answer import Answer, parse_stop_strings
from specjax.text._messages import tool_schemas
from specjax.text._reply import Reply, join
from specjax.text._splitter import Splitter
from specjax.text._tokenizer import Tokenizer


class ReplyParser:
    """Turns a request's new tokens into text, and splits that into the parts of a `Reply`.

    The parts do not depend on how the text was cut into tokens. It suits `generate_many`, which
    knows no tokenizer.

    Args:
        tokenizer: the target's.
        prompt: the request's token ids, which may have opened the reasoning.
        tools: those in the prompt. Without any, a call stays in the content.
        stop: strings that end the answer, and are not shown.
        eos_token_ids: the request's, whose text is not shown. By default the tokenizer's.
        skip_special_tokens: whether special tokens are left out of the text.
        raw: split nothing, as for bare text: all of it is content.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stop: str | Sequence[str] = (),
        eos_token_ids: Collection[int] | None = None,
        skip_special_tokens: bool = True,
        raw: bool = False,
    ) -> None:
        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(f"tokenizer must be a specjax.text.Tokenizer, got {type(tokenizer)}")
        schemas = tool_schemas(tools)
        if raw and schemas:
            raise ValueError("tools need a chat; with raw=True no call is parsed")
        tags = None if raw else tokenizer._thinking_tags
        form = tokenizer._tool_format() if schemas else None
        markers = [*(tags or ()), *((form.opening, form.closing, *form.markers) if form else ())]
        shown = {tokenizer._added[marker] for marker in markers if marker in tokenizer._added}
        eos = tokenizer.eos_token_ids if eos_token_ids is None else eos_token_ids
        stops = parse_stop_strings(stop)
        self._answer = Answer(tokenizer, stops, prompt, eos, skip_special_tokens, shown)
        in_reasoning = tags is not None and _last_added_token(tokenizer, prompt) == tags[0]
        self._splitter = Splitter(tags, in_reasoning, form, schemas)
        self._pieces: list[Reply] = []

    def push(self, token: int) -> Reply:
        """What this token adds, which may be nothing. Tokens after a stop are ignored."""
        return self._split(self._answer.push(int(token)), last=self.stopped)

    def flush(self) -> Reply:
        """What is still held. Call it once the request has ended."""
        return self._split(self._answer.flush(), last=True)

    @property
    def stopped(self) -> bool:
        """Whether an EOS or a stop string has ended the answer."""
        return self._answer.stopped

    @property
    def reply(self) -> Reply:
        """All the pieces so far, joined."""
        return join(self._pieces)

    def _split(self, text: str, last: bool) -> Reply:
        if piece := self._splitter.push(text, last=last):
            self._pieces.append(piece)
        return piece


def _last_added_token(tokenizer: Tokenizer, prompt: Sequence[int]) -> str | None:
    """A turn begins with such a token, so a tag in an earlier turn is never the last."""
    spellings = {token: text for text, token in tokenizer._added.items()}
    return next((spellings[t] for t in map(int, reversed(prompt)) if t in spellings), None)
