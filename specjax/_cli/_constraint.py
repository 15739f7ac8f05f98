"""Compiles what `--regex`, `--json-schema`, `--grammar` or a line's `response_format` asks for."""

import argparse
from pathlib import Path
from typing import Any

from specjax._cli import _prompts, _terminal


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the flags ask for, as an answer's settings record it."""
    if arguments.json_schema is not None:
        return {"json_schema": read_schema(arguments.json_schema)}
    if arguments.grammar is not None:
        return {"grammar": _prompts.read_text(arguments.grammar)}
    return {} if arguments.regex is None else {"regex": arguments.regex}


def load(arguments: argparse.Namespace) -> Any:
    """The flags' constraint, or None if the output is free."""
    if not (asked := settings(arguments)):
        return None
    ((kind, source),) = asked.items()

    from specjax import constraints

    _terminal.progress("Compiling the constraint...")
    try:
        return getattr(constraints, kind)(source, arguments.model, revision=arguments.revision)
    except ValueError as error:
        where = arguments.json_schema or arguments.grammar or "--regex"
        raise ValueError(f"{where}: {error}") from error


def flag(arguments: argparse.Namespace) -> str:
    return (
        "--grammar"
        if arguments.grammar
        else "--json-schema"
        if arguments.json_schema
        else "--regex"
    )


def compile_schema(schema: dict[str, Any] | str, arguments: argparse.Namespace) -> Any:
    from specjax import constraints

    return constraints.json_schema(schema, arguments.model, revision=arguments.revision)


def read_schema(path: Path) -> dict[str, Any]:
    if not isinstance(schema := _prompts.read_json(path), dict):
        raise ValueError(f'{path} must hold a JSON object, such as {{"type": "integer"}}')
    return schema
