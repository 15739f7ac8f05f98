"""Turns messages and tools, as OpenAI's clients send them, into what chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_FUNCTION_NAME = re.compile(r"[\w.:/-]+")


def is_message(value: Any) -> bool:
    """A dict, or a pydantic model such as the `message` that OpenAI's client returns."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def is_chat(prompt: Any) -> bool:
    """A template renders a missing key as nothing, so a misspelt one would pass in silence."""
    if not (isinstance(prompt, list | tuple) and prompt and all(map(is_message, prompt))):
        return False
    return all("role" in m and ("content" in m or "tool_calls" in m) for m in map(_plain, prompt))


def parse_messages(messages: Any) -> list[dict[str, Any]]:
    """Copies with no nulls, whose content is one string where it was a list of parts."""
    if not is_chat(messages):
        raise TypeError(
            f'messages must be a list of {{"role": ..., "content": ...}}, got {messages!r:.80}'
        )
    return [_parse_message(_plain(m), f"messages[{i}]") for i, m in enumerate(messages)]


def parse_tools(tools: Any) -> list[dict[str, Any]] | None:
    """None for an empty list, for which some templates would announce tools and list none."""
    if tools is None:
        return None
    if not (isinstance(tools, list | tuple) and all(map(is_message, tools))):
        raise TypeError(
            'tools must be a list of {"type": "function", "function": {"name": ...}},'
            f" got {tools!r:.80}"
        )
    return [_plain(tool) for tool in tools] or None


def tool_schemas(tools: Any) -> dict[str, Any]:
    """Each function's parameters, by its name."""
    schemas = {}
    for i, tool in enumerate(parse_tools(tools) or ()):
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and _FUNCTION_NAME.fullmatch(name)):
            raise ValueError(
                f"tools[{i}] must be a function whose name has only letters, digits and _-.:/,"
                f" got {tool!r:.80}"
            )
        if name in schemas:
            raise ValueError(f"tools has two functions named {name}")
        schemas[name] = function.get("parameters") or {}
    return schemas


def rewrite_calls(
    messages: Sequence[Message], *, null_content: bool, parse: bool, name: str | None = None
) -> list[Message]:
    """The chat, with its tool calls in one of the forms that templates are written for.

    Args:
        messages: from `parse_messages`.
        null_content: whether a message with only calls has a content of None, rather than "".
        parse: whether arguments that are JSON text, as OpenAI sends them, become an object.
        name: a name to give to every function that is called.
    """

    def rewrite(call: Message) -> Message:
        if "function" in call:
            return {**call, "function": rewrite(call["function"])}
        call = {**call} if name is None else {**call, "name": name}
        if parse and isinstance(arguments := call.get("arguments"), str):
            call["arguments"] = _parse_arguments(arguments)
        return call

    empty = None if null_content else ""
    return [
        {**m, "content": m["content"] or empty, "tool_calls": [*map(rewrite, m["tool_calls"])]}
        if "tool_calls" in m
        else m
        for m in messages
    ]


def _parse_message(given: dict[str, Any], where: str) -> dict[str, Any]:
    # Templates test for a key, such as `"tool_calls" in message`, and print a null as "None".
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise TypeError(f"the role of {where} must be a string, got {given['role']!r:.80}")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls
    ):
        raise TypeError(f"the tool_calls of {where} must be a list of objects, got {calls!r:.80}")
    if calls:
        message["tool_calls"] = calls
    content = message.get("content", message.get("refusal", ""))
    parts = content if isinstance(content, list) else [content]
    # A tool's result may be any JSON, which the template writes out.
    if message["role"] not in ("tool", "ipython") or (parts and all(map(_is_text_part, parts))):
        content = _join_parts(content, parts, where)
    message["content"] = content
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


def _join_parts(content: Any, parts: list[Any], where: str) -> Any:
    if not isinstance(content, list) and not (isinstance(content, dict) and "type" in content):
        return content
    for part in parts:
        if not (isinstance(part, str) or _is_text_part(part)):
            raise ValueError(
                f'specjax reads only text, as {{"type": "text", "text": ...}}, and the content of'
                f" {where} has the part {part!r:.60}"
            )
    return "\n".join(p if isinstance(p, str) else p[_TEXT_KEYS[p["type"]]] for p in parts)


def _is_text_part(part: Any) -> bool:
    key = _TEXT_KEYS.get(str(part.get("type"))) if isinstance(part, dict) else None
    return key is not None and isinstance(part.get(key), str)


def _parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):  # A model wrote it, and may have written it wrong.
        return text
    return arguments if isinstance(arguments, dict) else text


def _plain(value: Any) -> Any:
    """Dicts and lists in place of mappings, tuples and pydantic models."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value
