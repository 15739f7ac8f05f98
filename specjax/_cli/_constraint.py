"""Compiles what `--regex` or `--json-schema` asks for."""

import argparse
import json
from pathlib import Path
from typing import Any

from specjax._cli import _prompts, _terminal


def load(arguments: argparse.Namespace) -> Any:
    """The automaton, or None if the output is free."""
    if arguments.regex is None and arguments.json_schema is None:
        return None
    schema = None if arguments.json_schema is None else read_schema(arguments.json_schema)

    from specjax import constraints

    _terminal.progress("Compiling the constraint...")
    try:
        if schema is None:
            return constraints.regex(arguments.regex, arguments.model)
        return constraints.json_schema(schema, arguments.model)
    except ValueError as error:
        raise ValueError(f"{arguments.json_schema or '--regex'}: {error}") from error


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(_prompts.read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    if not isinstance(schema, dict):
        raise ValueError(f'{path} must hold a JSON object, such as {{"type": "integer"}}')
    return schema
