"""What each line of a prompts file asks for, with the flags as its defaults."""

import argparse
import hashlib
import json
from typing import Any, NamedTuple

from specjax._cli import _arguments, _inputs, _prompts
from specjax.text._answer import parse_stop_strings
from specjax.text._chat_template import Message, is_chat


class Job(NamedTuple):
    place: int  # among the file's lines that are not blank, from 0
    line: int
    id: Any
    prompt: str | list[Message]
    settings: dict[str, Any]  # everything but the prompt that affects the answer

    @property
    def digest(self) -> str:
        return digest([self.prompt, self.id])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def parse_job(
    place: int,
    line: int,
    text: str,
    arguments: argparse.Namespace,
    shared: dict[str, Any],
    encode: _inputs.PromptEncoder,
) -> Job:
    """Raises `ValueError` for a bad line. Fields that it does not know are ignored."""
    record = {name: value for name, value in _prompts.parse(text).items() if value is not None}
    if "messages" in record and "prompt" not in record:
        if not is_chat(prompt := record["messages"]):
            raise ValueError('"messages" must be a list of {"role": ..., "content": ...} objects')
    else:
        prompt = _prompts.text_of(record)

    def option(name: str, default: Any) -> Any:
        if name not in record:
            return default if getattr(arguments, name) is None else getattr(arguments, name)
        return _parse_option(name, record[name])

    settings = shared | {"max_new_tokens": option("max_new_tokens", None)}
    sampling = {
        "temperature": option("temperature", 0.0),
        "top_k": option("top_k", 0),
        "top_p": option("top_p", 1.0),
        "seed": option("seed", 0),
    }
    if "seed" not in record:
        # A hash, not seed + index: with a sum, runs with adjacent seeds would share most keys.
        sampling["seed"] = int(digest([sampling["seed"], place]), 16) % 2**31
    if sampling["temperature"]:
        settings |= sampling
    try:
        stops = parse_stop_strings(record.get("stop", arguments.stop), encode.tokenizer)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if stops:
        settings["stop"] = list(stops)
    return Job(place, line, record.get("id"), prompt, settings)


def _parse_option(name: str, value: Any) -> Any:
    """Validates a value like its flag. Spreadsheets and pandas write 64 as "64" or 64.0."""
    whole = isinstance(value, float) and value.is_integer()
    try:
        return _arguments.LINE_OPTIONS[name](str(int(value) if whole else value))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f'"{name}": {error}') from None
    except ValueError:
        kind = "a number" if name in ("temperature", "top_p") else "a whole number"
        raise ValueError(f'"{name}": expected {kind}, got {json.dumps(value):.40}') from None
