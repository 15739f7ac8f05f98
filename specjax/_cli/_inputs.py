"""What can be read and checked in a moment, before JAX is imported and weights are fetched."""

import argparse
import os
from pathlib import Path
from typing import Any

from specjax._checkpoint.config.context import context_length
from specjax._checkpoint.config.sampling import read_sampling
from specjax._checkpoint.files import Checkpoint
from specjax._cli import _prompts, _terminal
from specjax._cli._arguments import DRAFTERS, NEUTRAL_SAMPLING, UNSET_TEMPERATURE
from specjax.text._messages import Message, parse_tools
from specjax.text._tokenizer import Tokenizer

# The flags, and the fields of a prompts file, that go to the chat template.
CHAT_OPTIONS = "system", "tools", "chat_template_kwargs", "continue_final_message"


class PromptEncoder:
    """Turns a prompt into ids that the model has room for."""

    def __init__(self, model: str, raw: bool = False, revision: str | None = None) -> None:
        self._model, checkpoint = model, Checkpoint(model, revision)
        config = checkpoint.config()
        if isinstance(config.get("text_config"), dict):  # a model with a vision tower
            config = {"model_type": config.get("model_type")} | config["text_config"]
        self._context = context_length(config)
        self.tokenizer = Tokenizer(checkpoint)
        self._raw = raw
        self._lacks_template = not raw and self.tokenizer.chat_template is None

    def announce(self) -> None:
        """Call it once the model has loaded, so that one that is refused gets only the refusal."""
        if self._lacks_template:
            _terminal.note(
                f"{self._model} has no chat template, so it will continue the bare text."
            )

    def is_chat(self, prompt: str | list[Message], raw: bool = False) -> bool:
        return not (isinstance(prompt, str) and (raw or self._raw or self._lacks_template))

    def __call__(self, prompt: str | list[Message], raw: bool = False, **options: Any) -> list[int]:
        """`options` are those of `CHAT_OPTIONS` that are set. Raises only `ValueError`."""
        if isinstance(prompt, str) and not self.is_chat(prompt, raw):
            if options:
                raise ValueError(f"{next(iter(options))} needs a chat template, and none is in use")
            tokens = self.tokenizer.encode(prompt)
        else:
            chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if "system" in options:
                chat = [{"role": "system", "content": options.pop("system")}, *chat]
            try:
                tokens = self.tokenizer.encode_chat(chat, **options)
            except TypeError as error:
                raise ValueError(str(error)) from None
        if self._context is not None and len(tokens) >= self._context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the model's context holds"
                f" {self._context}, answer included"
            )
        return tokens


def read_chat_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of `CHAT_OPTIONS` that the flags set."""
    options = {name: getattr(arguments, name) for name in CHAT_OPTIONS}
    if arguments.tools is not None:
        try:
            options["tools"] = parse_tools(_prompts.read_json(arguments.tools))
        except TypeError as error:
            raise ValueError(f"{arguments.tools}: {error}") from None
    return keep_set(options)


def keep_set(options: dict[str, Any]) -> dict[str, Any]:
    """An empty system message is set, since it takes the place of the template's own."""
    return {name: value for name, value in options.items() if value not in (None, False, [], {})}


def has_system_message(prompt: str | list[Message]) -> bool:
    return not isinstance(prompt, str) and prompt[0]["role"] in ("system", "developer")


def model_name(model: str) -> str:
    """The same from any working directory."""
    path = Path(os.path.expanduser(model))
    return str(path.resolve()) if path.exists() else model


def check_drafter_name(name: str) -> None:
    if name in DRAFTERS:
        return
    # A misspelt built-in name is far likelier than a hub id with no owner.
    if "/" not in name and not os.path.exists(name) and not name.endswith(".gguf"):
        raise ValueError(
            f"--drafter must be {', '.join(DRAFTERS)}, a hub id, a folder or a GGUF file,"
            f" got {name!r}"
        )
    Checkpoint(name).config()


def read_sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Every argument of `Sampling`: from the flags, then from the checkpoint if that is asked."""
    flags = {name: getattr(arguments, name) for name in NEUTRAL_SAMPLING}
    given = {k: v for k, v in flags.items() if v is not None and v is not UNSET_TEMPERATURE}
    if not arguments.recommended_sampling:
        return NEUTRAL_SAMPLING | given
    return NEUTRAL_SAMPLING | read_sampling(Checkpoint(arguments.model, arguments.revision)) | given


def check_sampling(arguments: argparse.Namespace, temperature: float) -> None:
    for name in ("top_k", "top_p", "min_p", "seed"):
        if getattr(arguments, name) is not None and not temperature:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} needs a --temperature above 0; without one it has no effect")


def sampling_in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """The options that can change an answer; none for plain greedy decoding."""
    changed = {
        name: options[name] for name, off in NEUTRAL_SAMPLING.items() if options[name] != off
    }
    if not options["temperature"]:
        return {name: value for name, value in changed.items() if name.endswith("_penalty")}
    # Version 1 of the answers' format records these three even where they are neutral.
    return {name: options[name] for name in ("temperature", "top_k", "top_p")} | changed
