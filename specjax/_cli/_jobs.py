"""What each line of a prompts file asks for, with the flags as its defaults."""

import argparse
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from specjax._cli import _arguments, _constraint, _inputs, _prompts
from specjax.text._answer import parse_stop_strings
from specjax.text._messages import Message, is_chat

_BUDGETS = "max_new_tokens", "max_completion_tokens", "max_tokens"
_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_READ = {
    *("id", "custom_id", "prompt", "messages", "turns", "stop", "raw", "skip_special_tokens"),
    *("response_format", "tool_choice", *_BUDGETS, *_inputs.CHAT_OPTIONS, *_arguments.LINE_OPTIONS),
}
# Fields that say nothing about the answer: Spec-Bench's, and OpenAI's for its own bookkeeping.
_LABELS = {"category", "question_id", "reference", "user", "metadata", "store", "stream"}
# Fields of OpenAI's and vLLM's requests that would change an answer, unless they are empty or so.
_NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(["n", "best_of"], 1),
    **dict.fromkeys(["logprobs", "top_logprobs", "logit_bias", "echo", "suffix", "functions"]),
    **dict.fromkeys(["min_tokens", "ignore_eos", "stop_token_ids", "structured_outputs"]),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"]),
    "add_generation_prompt": True,
}


class Job(NamedTuple):
    place: int  # among the file's lines that are not blank, from 0
    line: int
    id: Any
    digest: str  # of the prompt and the id
    settings: dict[str, Any]  # everything else that affects the answer
    tokens: np.ndarray
    is_chat: bool
    schema: dict[str, Any] | None  # from the line's own `response_format`


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class JobParser:
    """Parses lines. A bad flag raises as it is made, so that it is not reported for each line.

    Attributes:
        unread: the fields that lines had and that mean nothing to it.
    """

    def __init__(self, arguments: argparse.Namespace, encode: _inputs.PromptEncoder) -> None:
        self._arguments, self._encode = arguments, encode
        self._chat_options = _inputs.read_chat_options(arguments)
        self._sampling = _inputs.read_sampling_options(arguments)
        self.unread: dict[str, None] = {}
        parse_stop_strings(arguments.stop)
        self._shared: dict[str, Any] = {"model": _inputs.model_name(arguments.model)}
        for name in ("revision", "dtype", "quantize", "raw"):
            if value := getattr(arguments, name):
                self._shared[name] = value
        self._constraint = _constraint.settings(arguments)
        if "json_schema" in self._constraint:
            self._constraint["json_schema"] = _ordered_digest(self._constraint["json_schema"])

    def __call__(self, place: int, line: int, text: str) -> Job:
        """Raises `ValueError` for a bad line."""
        record = _without_nulls(_unwrap_batch_request(_prompts.parse(text)))
        for name, neutral in _NOT_IMPLEMENTED.items():
            if name in record and (record[name] or None) != neutral:
                raise ValueError(f'"{name}": {json.dumps(record[name]):.40} is not implemented')
        prompt = self._parse_prompt(record)
        options, raw = self._parse_chat_options(record, prompt), _parse_flag(record, "raw", False)
        tokens, chat = self._encode(prompt, raw, **options), self._encode.is_chat(prompt, raw)
        self.unread |= dict.fromkeys(name for name in record if name not in _READ | _LABELS)

        settings = self._shared | ({"raw": True} if raw else {})
        schema = _parse_response_format(record.get("response_format"))
        if schema is not None:
            settings["json_schema"] = _ordered_digest(schema)
        elif "response_format" not in record:
            settings |= self._constraint
        settings["max_new_tokens"] = self._parse_budget(record)
        settings |= self._parse_sampling(record, place)
        try:
            if stops := parse_stop_strings(record.get("stop", self._arguments.stop)):
                settings["stop"] = list(stops)
        except TypeError as error:
            raise ValueError(str(error)) from None
        if not _parse_flag(record, "skip_special_tokens", not self._arguments.keep_special_tokens):
            settings["skip_special_tokens"] = False
        for name, value in options.items():
            settings[name] = _ordered_digest(value) if name in ("system", "tools") else value
        own_id, ids = record.get("id", record.get("custom_id")), np.array(tokens, np.int32)
        return Job(place, line, own_id, digest([prompt, own_id]), settings, ids, chat, schema)

    def _parse_prompt(self, record: dict[str, Any]) -> str | list[Message]:
        if "messages" not in record:
            return _prompts.text_of(record)
        if "prompt" in record:
            self.unread["messages"] = None
            return _prompts.text_of(record)
        if not is_chat(record["messages"]):
            raise ValueError('"messages" must be a list of {"role": ..., "content": ...} objects')
        return record["messages"]

    def _parse_chat_options(self, record: dict[str, Any], prompt: Any) -> dict[str, Any]:
        options = self._chat_options | {k: record[k] for k in _inputs.CHAT_OPTIONS if k in record}
        _parse_flag(record, "continue_final_message", False)
        if isinstance(own := record.get("chat_template_kwargs"), dict):
            options["chat_template_kwargs"] = (
                self._chat_options.get("chat_template_kwargs", {}) | own
            )
        if not isinstance(options.get("system", ""), str | list):
            raise ValueError(f'"system": expected a string, got {json.dumps(record["system"]):.40}')
        if _inputs.has_system_message(prompt):
            if "system" in record:
                raise ValueError('it has both "system" and a system message')
            options.pop("system", None)
        if (choice := record.get("tool_choice", "auto")) == "none":
            options.pop("tools", None)
        elif choice != "auto":
            raise ValueError(f'"tool_choice": {json.dumps(choice):.40} is not implemented')
        return _inputs.keep_set(options)

    def _parse_budget(self, record: dict[str, Any]) -> int:
        budgets = {
            k: _parse_option(k, record[k], "max_new_tokens") for k in _BUDGETS if k in record
        }
        if len({*budgets.values()}) > 1:
            raise ValueError(f"{' and '.join(map(json.dumps, budgets))} differ; give one")
        return next(iter(budgets.values()), self._arguments.max_new_tokens)

    def _parse_sampling(self, record: dict[str, Any], place: int) -> dict[str, Any]:
        own = {k: _parse_option(k, record[k], k) for k in (*self._sampling, "seed") if k in record}
        settings = _inputs.sampling_in_effect(self._sampling | own)
        if "temperature" in settings:
            # A hash, not seed + index: with a sum, runs with adjacent seeds would share most keys.
            derived = int(digest([self._arguments.seed or 0, place]), 16) % 2**31
            settings["seed"] = own.get("seed", derived)
        return settings


def _ordered_digest(value: Any) -> str:
    """The order of a schema's properties is the order of the answer's, so it counts."""
    return digest(repr(value))


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}


def _unwrap_batch_request(record: dict[str, Any]) -> dict[str, Any]:
    """A line of OpenAI's batch format, as one of ours. Any other line stays as it is."""
    if not isinstance(record.get("body"), dict) or "prompt" in record or "messages" in record:
        return record
    url, body = record.get("url") or "/v1/chat/completions", record["body"]
    if not isinstance(url, str) or url not in _URLS:
        raise ValueError(f'"url" must be {" or ".join(_URLS)}, got {json.dumps(url):.40}')
    if _URLS[url] not in body:
        raise ValueError(f'the "body" of a request to {url} needs "{_URLS[url]}"')
    outer = {name: value for name, value in record.items() if name not in ("method", "url", "body")}
    return outer | body | {"raw": _URLS[url] == "prompt"}


def _parse_response_format(given: Any) -> dict[str, Any] | None:
    """The schema that it asks for, or None for free text."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # llama.cpp's form
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise ValueError(
        '"response_format": expected {"type": "json_schema", "json_schema": {"schema": ...}},'
        f' or the type "json_object" or "text", got {json.dumps(given):.40}'
    )


def _parse_flag(record: dict[str, Any], name: str, default: bool) -> bool:
    if (value := record.get(name, default)) not in (False, True):
        raise ValueError(f'"{name}": expected true or false, got {json.dumps(value):.40}')
    return bool(value)


def _parse_option(name: str, value: Any, flag: str) -> Any:
    """Validates a value like its flag. Spreadsheets and pandas write 64 as "64" or 64.0."""
    whole = isinstance(value, float) and value.is_integer()
    try:
        return _arguments.LINE_OPTIONS[flag](str(int(value) if whole else value))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f'"{name}": {error}') from None
    except ValueError:
        kind = "a whole number" if flag in ("max_new_tokens", "top_k", "seed") else "a number"
        raise ValueError(f'"{name}": expected {kind}, got {json.dumps(value):.40}') from None
