"""Reads prompts from what people type and save."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_EXPECTED = 'expected one object a line, such as {"prompt": "Hello"}'


class Prompt(NamedTuple):
    text: str
    category: str
    line: int


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or what a byte order mark names, with every line ending as a newline."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{source}, line {line}: not valid text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None


def read_prompts(path: Path) -> list[Prompt]:
    """One JSON object a line, with a `prompt` or Spec-Bench's `turns` (the first is used)."""
    prompts = []
    for number, line in numbered_lines(path):
        try:
            record = parse(line)
            category = "" if record.get("category") is None else str(record["category"]).strip()
            prompts.append(Prompt(text_of(record), category or "uncategorised", number))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return prompts


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Raises if there are none."""
    # Not `splitlines`, which also breaks at separators that a JSON string may hold. Files that
    # were joined have byte order marks in the middle.
    lines = (line.lstrip("\ufeff").strip() for line in read_text(path).split("\n"))
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if line]
    if not numbered:
        raise ValueError(f"{path} has no prompts")
    if numbered[0][1].startswith("[") and numbered[-1][1].endswith("]"):
        raise ValueError(f"{path} is one JSON array; {_EXPECTED}. `jq -c '.[]'` converts it")
    if not any(line.startswith("{") and line.endswith("}") for _, line in numbered):
        raise ValueError(f"{path} {_guess_format(path, numbered[0][1])}; {_EXPECTED}")
    return numbered


def _guess_format(path: Path, first_line: str) -> str:
    if first_line.startswith(("{", "[")):
        return "has no whole JSON object on any line (`jq -c .` joins those that are spread out)"
    if path.suffix.lower() in (".csv", ".tsv") or re.fullmatch(
        r'[\w"]+([,;\t][\w" ]+)+', first_line
    ):
        return "looks like CSV, not JSON Lines"
    return "is not JSON Lines"


def parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}; {_EXPECTED}") from None
    except RecursionError:
        raise ValueError(f"nested too deeply; {_EXPECTED}") from None
    if not isinstance(record, dict):
        raise ValueError(_EXPECTED)
    return record


def text_of(record: dict[str, Any]) -> str:
    text, turns = record.get("prompt"), record.get("turns")
    if text is None and isinstance(turns, list) and turns:
        text = turns[0]
    if not isinstance(text, str):
        raise ValueError('expected a string in "prompt", or a list of strings in "turns"')
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text
