"""Splits an answer's text into reasoning, content and tool calls, however it is cut into pieces."""

from collections.abc import Callable

from specjax.text._reply import Reply, ToolCall, join
from specjax.text._tool_formats import Schemas, ToolFormat


class Splitter:
    """Each stage takes what it can from the held text, and may hand over to another stage.

    Args:
        tags: those around the model's reasoning, if it has any.
        in_reasoning: whether the prompt has opened the reasoning.
        form: that of tool calls, or None to leave them in the content.
    """

    def __init__(
        self,
        tags: tuple[str, str] | None,
        in_reasoning: bool,
        form: ToolFormat | None,
        schemas: Schemas,
    ) -> None:
        self._opening, self._closing = tags or ("", "")
        self._form, self._schemas = form, schemas
        self._held, self._ended = "", False
        self._has_content = False
        self._after_tag = in_reasoning  # Line breaks that follow a tag are layout, not text.
        self._stage: Callable[[], Reply] = (
            self._reasoning if in_reasoning else self._start if tags else self._content
        )

    def push(self, text: str, *, last: bool = False) -> Reply:
        """What can now be told apart. The `last` text leaves nothing held."""
        self._held, self._ended = self._held + text, last
        pieces, stage = [], None
        while stage != self._stage:
            if self._after_tag:
                self._held = self._held.lstrip("\n")
                self._after_tag = not self._held
            stage = self._stage
            pieces.append(stage())
        return join(pieces)

    def _start(self) -> Reply:
        text = self._held.lstrip()
        if text.startswith(self._opening):
            self._held, self._after_tag = text.removeprefix(self._opening), True
            self._stage = self._reasoning
        elif self._ended or not self._opening.startswith(text):
            self._stage = self._content
        return Reply()

    def _reasoning(self) -> Reply:
        end = self._find(self._closing)
        text = self._take(len(self._held[:end].rstrip("\n")))
        if self._held.lstrip("\n").startswith(self._closing):
            self._held, self._after_tag = self._held.partition(self._closing)[2], True
            self._stage = self._content
        return Reply(reasoning=text)

    def _content(self) -> Reply:
        if (form := self._form) is None or (form.must_come_first and self._has_content):
            return Reply(content=self._take(len(self._held)))
        end = self._find(form.opening)
        if form.must_come_first and self._held[:end].strip():
            end = len(self._held)
        if self._held.startswith(form.opening, end):
            self._stage = self._call
        elif self._ended:
            return Reply(content=self._take(end))
        # The space before a call is dropped with it, so it waits.
        text = self._take(len(self._held[:end].rstrip()))
        self._has_content |= bool(text)
        return Reply(content=text)

    def _call(self) -> Reply:
        """A call that does not parse may only be unfinished, so it is held to the answer's end."""
        assert self._form is not None
        text = self._held.lstrip()
        calls, end = self._read_calls(text)
        if not calls and self._ended and self._form.closing:
            calls, end = self._read_calls(text + self._form.closing)
        if calls:
            self._held, self._after_tag, self._stage = text[end:], True, self._content
            return Reply(tool_calls=calls)
        if not self._ended:
            return Reply()
        self._has_content, self._stage = True, self._content
        return Reply(content=self._take(len(self._held) - len(text) + len(self._form.opening)))

    def _read_calls(self, text: str) -> tuple[tuple[ToolCall, ...], int]:
        assert self._form is not None
        try:
            calls, end = self._form.read(text, self._schemas)
        except ValueError:
            return (), 0
        for name, arguments in calls:
            if not (isinstance(name, str) and name in self._schemas and type(arguments) is dict):
                return (), 0
        return tuple(ToolCall(*call) for call in calls), end

    def _find(self, tag: str) -> int:
        """Where the held text has the tag, or may be about to; else its length."""
        text = self._held
        if (start := text.find(tag)) >= 0:
            return start
        if self._ended:
            return len(text)
        ends = range(max(0, len(text) - len(tag)), len(text) + 1)
        return next(start for start in ends if tag.startswith(text[start:]))

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text
