"""A checkpoint's tokenizer, the same on tokenizers 0.22 and 1.0."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from specjax._checkpoint.files import Checkpoint
from specjax.text._chat_template import ChatTemplate
from specjax.text._messages import Message
from specjax.text._special_tokens import named_tokens, read_tokenizer_config, tokens_to_add
from specjax.text._token_bytes import bytes_reader
from specjax.text._tool_formats import ToolFormat

_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)


class Tokenizer:
    """The tokenizer and chat template of a model.

    Args:
        name: a hub id, a folder or a GGUF file.
        revision: on the hub, a branch, a tag or a commit.
    """

    def __init__(
        self, name: str | os.PathLike[str] | Checkpoint, *, revision: str | None = None
    ) -> None:
        checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name, revision)
        if checkpoint.gguf is None:
            file = checkpoint.required_file("tokenizer.json")
            load = functools.partial(tokenizers.Tokenizer.from_file, str(file))
        else:
            file, layout = checkpoint.gguf.path, checkpoint.json("tokenizer.json")
            load = functools.partial(tokenizers.Tokenizer.from_str, json.dumps(layout))
        self._checkpoint, config = checkpoint, read_tokenizer_config(checkpoint)
        try:
            # A GGUF file gives each token's type, and some name a comma as a BOS they never use.
            self._backend, added = _prepare(load(), {} if checkpoint.gguf else config)
        except Exception as error:  # tokenizers raises the base class.
            raise ValueError(f"{file} is not a valid tokenizer: {error}") from error
        self._added = {entry.content: token for token, entry in added.items()}
        self._special = {token: entry.content for token, entry in added.items() if entry.special}
        named = {name: self._added.get(text) for name, text in named_tokens(config).items()}
        self._bos, self._eos = named.get("bos_token"), named.get("eos_token")
        self._adds_bos = self._bos is not None and config.get("add_bos_token") is True

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.from_checkpoint(self._checkpoint)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """What ends a turn of a chat: its EOS, and the token that the template ends an answer with.

        A model's config may name neither.
        """
        after = self.chat_template.end_of_turn.lstrip() if self.chat_template else ""
        closing = max(filter(after.startswith, self._added), key=len, default="")
        ids = self._eos, self._added.get(closing)
        return tuple(token for token in dict.fromkeys(ids) if token is not None)

    def encode(self, text: str) -> list[int]:
        """The ids of bare text, with one BOS token if the model expects it."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}")
        tokens = self._encode(text, add_special_tokens=True)
        if self._adds_bos and tokens[:1] != [self._bos]:
            return [self._bos, *tokens]  # type: ignore[list-item]
        # Text that was put through a template has its own BOS, and a second degrades the answer.
        if self._added_prefix and tokens[:2] == self._added_prefix * 2:
            return tokens[1:]
        return tokens

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The ids of a conversation, ready for the answer.

        Args:
            messages: `{"role": ..., "content": ...}`, in transformers' form or in OpenAI's.
            tools: the functions that the model may call, as OpenAI's clients describe them.
            chat_template_kwargs: variables for the template, such as `{"enable_thinking": False}`.
            continue_final_message: whether the last message is the start of the answer.
        """
        if self.chat_template is None:
            raise ValueError(f"{self._checkpoint.name} has no chat template")
        text = self.chat_template.render(
            messages, tools, chat_template_kwargs, continue_final_message
        )
        # The template writes whichever special tokens the model expects.
        return self._encode(text, add_special_tokens=False)

    def decode(self, tokens: ArrayLike, *, skip_special_tokens: bool = True) -> str:
        """The text of one request's ids, a list or an array. The padding, -1, has none."""
        ids = np.asarray(tokens)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                "tokens must be one request's ids, such as result.tokens[0],"
                f" got {ids.dtype} of shape {list(ids.shape)}"
            )
        kept = [token for token in ids.tolist() if self._spelling(token, skip_special_tokens)]
        return self._backend.decode(kept, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be only part of a character."""
        return self._read_bytes(token)

    @functools.cached_property
    def _read_bytes(self) -> Callable[[int], bytes]:
        decoder = (self._checkpoint.json("tokenizer.json") or {}).get("decoder") or {}
        decode = functools.partial(self.decode, skip_special_tokens=False)
        return bytes_reader(decoder, lambda token: self._spelling(token, False) or "", decode)

    @property
    def _thinking_tags(self) -> tuple[str, str] | None:
        """The tags around the model's reasoning, if they are tokens of their own."""
        return next((tags for tags in _THINKING_TAGS if self._added.keys() >= {*tags}), None)

    def _tool_format(self) -> ToolFormat:
        if form := self.chat_template and self.chat_template.tool_format:
            return form
        raise ValueError(
            f"{self._checkpoint.name} has no chat template with tool calls in a format that specjax"
            " reads: Hermes's (Qwen3, SmolLM3), Qwen3.5's, Mistral's or Llama 3's"
        )

    def _spelling(self, token: int, skip_special_tokens: bool = True) -> str | None:
        """How the vocabulary writes a token; None for one that is skipped or that it lacks."""
        # Models pad their logits beyond the vocabulary, and results are padded with -1.
        if token < 0 or (skip_special_tokens and token in self._special):
            return None
        return self._backend.id_to_token(token)

    def _special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        joined = "\0".join(texts)
        return {token: text for token, text in self._special.items() if text in joined}

    @functools.cached_property
    def _added_prefix(self) -> list[int]:
        """The token, if any, that tokenizer.json puts before every text."""
        first = self._encode("a", add_special_tokens=True)[:1]
        return first if first != self._encode("a", add_special_tokens=False)[:1] else []

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text is not valid UTF-8") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids


def _prepare(tokenizer: Any, config: Mapping[str, Any]) -> tuple[Any, dict[int, Any]]:
    """What encodes and decodes, and the added tokens by id."""
    backend, added = _compile(tokenizer)
    if missing := tokens_to_add(config, added.values()):
        tokenizer.add_tokens(missing)
        return _compile(tokenizer)
    return backend, added


def _compile(tokenizer: Any) -> tuple[Any, dict[int, tokenizers.AddedToken]]:
    # A file can ask to pad or truncate, left over from training.
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()
        return compiled, compiled.added_tokens
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, tokenizer.get_added_tokens_decoder()
