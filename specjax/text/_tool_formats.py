"""The ways in which model families write tool calls, and how each is read back.

`constraints/_tool_call.py` has a grammar for each.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from specjax.text._xml_values import parse_value

Call = tuple[Any, Any]  # what the model gave as a function's name, and as its arguments
Schemas = Mapping[str, Any]  # each function's parameters, by its name


class ToolFormat(NamedTuple):
    """`read` takes a text that starts with `opening`, and gives its calls and where they end.

    It raises `ValueError` for a text that is malformed or unfinished.
    """

    opening: str
    read: Callable[[str, Schemas], tuple[list[Call], int]]
    closing: str = ""  # It may be missing where the answer ends.
    markers: tuple[str, ...] = ()  # others that may be special tokens
    must_come_first: bool = False  # since its opening is common in ordinary text


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite_float(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


# Models put raw line breaks in long strings, which `strict` would refuse.
_JSON = json.JSONDecoder(parse_float=_finite_float, parse_constant=_refuse_constant, strict=False)


def _expect(pattern: str, text: str, start: int) -> re.Match[str]:
    if match := re.compile(pattern).match(text, start):
        return match
    raise ValueError(f"expected {pattern}")


def _read_json(text: str, start: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, _expect(r"\s*", text, start).end())
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def _call_from(value: Any) -> Call:
    if not isinstance(value, dict):
        raise ValueError("a call must be an object")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # as OpenAI's API has them, which some models have learned
        arguments, _ = _read_json(arguments, 0)
    return value.get("name"), arguments


def _read_hermes(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    value, end = _read_json(text, len(HERMES.opening))
    return [_call_from(value)], _expect(r"\s*</tool_call>", text, end).end()


def _read_xml(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    function = _expect(r"\s*<function=([^>\n]+)>", text, len(QWEN_XML.opening))
    name, arguments, end = function[1], dict[str, Any](), function.end()
    while True:
        tag = _expect(r"\s*(?:<parameter=([^>\n]+)>|</function>\s*</tool_call>)", text, end)
        if tag[1] is None:
            return [(name, arguments)], tag.end()
        end = text.index("</parameter>", tag.end())
        value = text[tag.end() : end].removeprefix("\n").removesuffix("\n")
        arguments[tag[1]] = parse_value(value, schemas.get(name), tag[1], _JSON)
        end += len("</parameter>")


def _read_mistral_list(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    values, end = _read_json(text, len(MISTRAL_LIST.opening))
    if not (isinstance(values, list) and values):
        raise ValueError("expected a list of calls")
    return [*map(_call_from, values)], end


def _read_mistral(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    head = _expect(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", text, len(MISTRAL.opening))
    arguments, end = _read_json(text, head.end())
    return [(head[1], arguments)], end


def _read_llama(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    value, end = _read_json(text, 0)
    if not value.keys() & {"parameters", "arguments"}:
        raise ValueError("it is an answer in JSON")
    return [_call_from(value)], end


HERMES = ToolFormat("<tool_call>", _read_hermes, "</tool_call>")
QWEN_XML = ToolFormat("<tool_call>", _read_xml, "</tool_call>")
MISTRAL_LIST = ToolFormat("[TOOL_CALLS]", _read_mistral_list)
MISTRAL = ToolFormat("[TOOL_CALLS]", _read_mistral, markers=("[CALL_ID]", "[ARGS]"))
LLAMA = ToolFormat("{", _read_llama, must_come_first=True)

# A chat template has the first format of which it holds every sign.
_SIGNS = (
    (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (HERMES, ("<tool_call>", '"arguments')),
    (MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (LLAMA, ("ipython", '"parameters":')),
)


def detect_format(template_source: str) -> ToolFormat | None:
    return next((form for form, signs in _SIGNS if all(s in template_source for s in signs)), None)


def write_hermes(call: Mapping[str, Any]) -> str:
    """An earlier message's call, whose arguments have been parsed."""
    function = call.get("function", call)
    fields = {"name": function.get("name"), "arguments": function.get("arguments", {})}
    return f"{HERMES.opening}\n{json.dumps(fields, ensure_ascii=False)}\n{HERMES.closing}"
