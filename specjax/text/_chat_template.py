"""Renders a checkpoint's chat template to the text that transformers would give."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from specjax._checkpoint.files import Checkpoint

Message = Mapping[str, Any]


def is_chat(prompt: Any) -> bool:
    """A template renders a missing key as nothing, so a misspelt one would pass in silence."""
    if not (isinstance(prompt, list | tuple) and prompt):
        return False
    return all(
        isinstance(m, Mapping) and "role" in m and ("content" in m or "tool_calls" in m)
        for m in prompt
    )


class ChatTemplate:
    """A template is untrusted code, so it runs in jinja2's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        """The checkpoint's template, or None if it has none, as base models do not."""
        config = checkpoint.json("tokenizer_config.json") or {}
        file = checkpoint.file("chat_template.jinja")
        source = file.read_text(encoding="utf-8") if file else config.get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
        if not source:
            return None
        if "added_tokens_decoder" not in config:
            # Old checkpoints name their special tokens in a file of their own.
            config = config | (checkpoint.json("special_tokens_map.json") or {})
        return cls(source, _special_tokens(config))

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, ending where the assistant's answer begins."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # A template can raise whatever Python's operators can.
            raise ValueError(f"the chat template refused the messages: {error}") from error


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # jinja2's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
