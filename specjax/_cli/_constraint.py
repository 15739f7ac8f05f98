"""Compiles what `--regex`, `--json-schema` or a line's `response_format` asks for."""

import argparse
from pathlib import Path
from typing import Any

from specjax._cli import _prompts, _terminal


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the flags ask for, as an answer's settings record it."""
    if arguments.json_schema is not None:
        return {"json_schema": read_schema(arguments.json_schema)}
    return {} if arguments.regex is None else {"regex": arguments.regex}


def load(arguments: argparse.Namespace) -> Any:
    """The flags' automaton, or None if the output is free."""
    if arguments.regex is None and arguments.json_schema is None:
        return None
    schema = None if arguments.json_schema is None else read_schema(arguments.json_schema)

    from specjax import constraints

    _terminal.progress("Compiling the constraint...")
    try:
        if schema is None:
            return constraints.regex(arguments.regex, arguments.model, revision=arguments.revision)
        return compile_schema(schema, arguments)
    except ValueError as error:
        raise ValueError(f"{arguments.json_schema or '--regex'}: {error}") from error


def compile_schema(schema: dict[str, Any] | str, arguments: argparse.Namespace) -> Any:
    from specjax import constraints

    return constraints.json_schema(schema, arguments.model, revision=arguments.revision)


def read_schema(path: Path) -> dict[str, Any]:
    if not isinstance(schema := _prompts.read_json(path), dict):
        raise ValueError(f'{path} must hold a JSON object, such as {{"type": "integer"}}')
    return schema
