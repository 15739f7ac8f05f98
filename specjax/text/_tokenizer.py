"""A checkpoint's tokenizer, the same on tokenizers 0.22 and 1.0."""

import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from specjax._checkpoint.files import Checkpoint
from specjax.text._chat_template import ChatTemplate, Message, is_chat

# How a SentencePiece vocabulary spells a byte that is in none of its pieces.
FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """The tokenizer and chat template of a model. `name` is a hub id, a folder or a GGUF file."""

    def __init__(self, name: str | os.PathLike[str] | Checkpoint) -> None:
        self._checkpoint = checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name)
        if checkpoint.gguf is None:
            file = checkpoint.required_file("tokenizer.json")
            load = functools.partial(tokenizers.Tokenizer.from_file, str(file))
        else:
            file, layout = checkpoint.gguf.path, checkpoint.json("tokenizer.json")
            load = functools.partial(tokenizers.Tokenizer.from_str, json.dumps(layout))
        try:
            self._backend, added = _prepare(load())
        except Exception as error:  # tokenizers raises the base class.
            raise ValueError(f"{file} is not a valid tokenizer: {error}") from error
        self._special = {token: entry.content for token, entry in added.items() if entry.special}

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.from_checkpoint(self._checkpoint)

    def encode(self, text: str) -> list[int]:
        """The ids of bare text, with the BOS token if the model expects one."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}")
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The ids of `{"role": ..., "content": ...}` messages, ready for the answer."""
        if not is_chat(messages):
            raise TypeError(
                f'messages must be a list of {{"role": ..., "content": ...}}, got {messages!r:.80}'
            )
        if self.chat_template is None:
            raise ValueError(f"{self._checkpoint.name} has no chat template")
        # The template writes its own BOS, and a second one degrades the answer.
        return self._encode(self.chat_template.render(messages), add_special_tokens=False)

    def decode(self, tokens: ArrayLike) -> str:
        """The text of one request's ids, a list or an array. Special tokens and -1 have none."""
        ids = np.asarray(tokens)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                "tokens must be one request's ids, such as result.tokens[0],"
                f" got {ids.dtype} of shape {list(ids.shape)}"
            )
        return self._backend.decode([token for token in ids.tolist() if self._spelling(token)])

    def _spelling(self, token: int) -> str | None:
        """How the vocabulary writes a token; None for a special token or an id that it lacks."""
        # Models pad their logits beyond the vocabulary, and results are padded with -1.
        if token < 0 or token in self._special:
            return None
        return self._backend.id_to_token(token)

    def special_token_in(self, text: str) -> str | None:
        return next((spelling for spelling in self._special.values() if spelling in text), None)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text is not valid UTF-8") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids


def _prepare(tokenizer: Any) -> tuple[Any, dict[int, tokenizers.AddedToken]]:
    """What encodes and decodes, and the added tokens by id."""
    # A file can ask to pad or truncate, left over from training.
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()
        return compiled, compiled.added_tokens
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, tokenizer.get_added_tokens_decoder()
