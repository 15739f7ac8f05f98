"""What can be read and checked in a moment, before JAX is imported and weights are fetched."""

import argparse
import os
from pathlib import Path

from specjax._checkpoint.files import Checkpoint
from specjax._cli import _terminal
from specjax._cli._arguments import DRAFTERS
from specjax.text._chat_template import Message
from specjax.text._tokenizer import Tokenizer


class PromptEncoder:
    """Turns a prompt into ids that the model has room for."""

    def __init__(self, model: str, raw: bool = False) -> None:
        checkpoint = Checkpoint(model)
        config = checkpoint.config()
        if isinstance(config.get("text_config"), dict):  # a model with a vision tower
            config = config["text_config"]
        self._context = config.get("max_position_embeddings")
        self.tokenizer = Tokenizer(checkpoint)
        self._raw = raw or self.tokenizer.chat_template is None
        if self._raw and not raw:
            _terminal.note(f"{model} has no chat template, so it will continue the bare text.")

    def __call__(self, prompt: str | list[Message]) -> list[int]:
        if not isinstance(prompt, str):
            tokens = self.tokenizer.encode_chat(prompt)
        elif self._raw:
            tokens = self.tokenizer.encode(prompt)
        else:
            tokens = self.tokenizer.encode_chat([{"role": "user", "content": prompt}])
        if isinstance(self._context, int) and len(tokens) >= self._context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the model's context holds"
                f" {self._context}, answer included"
            )
        return tokens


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


def check_sampling(arguments: argparse.Namespace) -> None:
    given = {"--top-k": arguments.top_k, "--top-p": arguments.top_p, "--seed": arguments.seed}
    for flag, value in given.items():
        if value is not None and not arguments.temperature:
            raise ValueError(f"{flag} needs a --temperature above 0; without one it has no effect")
