"""For each format of tool calls: a tokenizer, and calls as its family's template writes them."""

import json
from typing import NamedTuple

from support import tiny_text

from specjax.text import ToolCall

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 16},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/unit"},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{2}$"}, {"type": "null"}]},
    },
    "required": ["city", "days"],
    "$defs": {"unit": {"enum": ["C", "1"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get"}},
]
CALLS = ToolCall("get_weather", {"city": "42", "days": 3, "hours": [True]}), ToolCall("get", {})
ARGUMENTS = '{"city": "42", "days": 3, "hours": [true]}'


class Family(NamedTuple):
    signs: str  # what tells its template
    tokens: tuple[str, ...]
    special: bool
    text: str
    calls: tuple[ToolCall, ...] = CALLS


_TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_BRACKETS = "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
FAMILIES = {
    "hermes": Family(
        '<tool_call> "arguments":',
        _TAGS,
        False,
        f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
    ),
    "qwen3.5": Family(
        "<tool_call> <function= <parameter=",
        _TAGS,
        False,
        "<tool_call>\n<function=get_weather>\n<parameter=city>\n42\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n<parameter=hours>\n[true]\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
    ),
    "mistral list": Family(
        "[TOOL_CALLS]",
        _BRACKETS,
        True,
        f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {ARGUMENTS}}},'
        ' {"name": "get", "arguments": {}}]',
    ),
    "mistral": Family(
        "[TOOL_CALLS] [ARGS]",
        _BRACKETS,
        True,
        f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]get[CALL_ID]abcDEF123[ARGS]{{}}",
    ),
    "llama": Family(
        'ipython "parameters":',
        ("<think>", "</think>", "<|python_tag|>"),
        True,
        f'{{"name": "get_weather", "parameters": {ARGUMENTS}}}',
        CALLS[:1],
    ),
}


def write_tokenizer(folder, family):
    """Byte-level, with the family's tokens after the bytes. Its template lists the tools' names."""
    signs, tokens, special, *_ = FAMILIES[family]
    listing = "{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}"
    template = f"{{# {signs} #}}{listing}{tiny_text.TEMPLATE}"
    tiny_text.write_byte_level_tokenizer(folder, chat_template=template)
    layout = json.loads((folder / "tokenizer.json").read_text())
    like = layout["added_tokens"][0] | {"special": special}
    layout["added_tokens"] += [like | dict(id=258 + i, content=t) for i, t in enumerate(tokens)]
    (folder / "tokenizer.json").write_text(json.dumps(layout))
    return folder
