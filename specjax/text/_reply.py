"""A chat's answer in its parts: reasoning, content and tool calls."""

import dataclasses
import json
import uuid
from collections.abc import Iterable
from typing import Any

# Mistral's templates refuse an id of any other length.
_ID_LENGTH = 9


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. Get one from a `Reply`.

    Attributes:
        name: one of the tools'.
        arguments: parsed. They fit the tool's schema only under `constraints.tool_call`.
        id: random, for the `tool_call_id` of the message with its result. `==` ignores it.
    """

    name: str
    arguments: dict[str, Any]
    id: str = dataclasses.field(
        default_factory=lambda: uuid.uuid4().hex[:_ID_LENGTH], compare=False
    )


@dataclasses.dataclass(frozen=True)
class Reply:
    """An answer, or a piece of one. It is false if it is empty. Get one from a `ReplyParser`.

    Attributes:
        reasoning: what the model thought first, without the tags.
        content: the text for the user.
        tool_calls: each is whole, in a piece too.
    """

    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.tool_calls)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's form, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [*map(_as_openai, self.tool_calls)]
        return message


def join(pieces: Iterable[Reply]) -> Reply:
    pieces = list(pieces)
    return Reply(
        "".join(piece.reasoning for piece in pieces),
        "".join(piece.content for piece in pieces),
        tuple(call for piece in pieces for call in piece.tool_calls),
    )


def _as_openai(call: ToolCall) -> dict[str, Any]:
    # A lone surrogate cannot be UTF-8, but JSON has an escape for it.
    text = json.dumps(call.arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": text}}
