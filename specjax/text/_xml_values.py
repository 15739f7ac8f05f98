"""Qwen3.5 writes strings without quotes, so only a tool's schema tells "1" from 1."""

import json
from typing import Any

# Its template writes earlier calls' values as Python prints them, and the model follows that.
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def parse_value(text: str, schema: Any, name: str, decoder: json.JSONDecoder) -> Any:
    """The parameter `name` of a function: JSON if its schema allows that, and else a string."""
    try:
        value = decoder.decode(_PYTHON_LITERALS.get(text, text))
    except (ValueError, RecursionError):
        return text
    declared = set[str]()
    for part in _branches(schema, schema):
        if isinstance(properties := part.get("properties"), dict):
            declared = declared.union(*map(_types, _branches(properties.get(name), schema)))
    is_string = isinstance(value, str) or "string" in declared
    return text if is_string and not (_TYPES[type(value)] - {"string"}) & declared else value


def _types(schema: dict[str, Any]) -> set[str]:
    if (stated := schema.get("type")) is not None:
        return set(map(str, stated if isinstance(stated, list) else [stated]))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    listed = values if isinstance(values, list) else []
    return set[str]().union(*(_TYPES.get(type(value), ()) for value in listed))


def _branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and those that it combines or refers to within `root`."""
    found, pending = dict[int, Any](), [schema]
    while pending:
        if isinstance(part := pending.pop(), dict) and id(part) not in found:
            found[id(part)] = part
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += part[keyword] if isinstance(part.get(keyword), list) else []
            if isinstance(reference := part.get("$ref"), str):
                target = root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
    return [*found.values()]
