"""Strings or chat messages in, text out. Needs the `hub` extra."""

import importlib
from typing import TYPE_CHECKING, Any

from specjax.text._reply import Reply, ToolCall
from specjax.text._reply_parser import ReplyParser
from specjax.text._tokenizer import Tokenizer

__all__ = ["Generation", "Reply", "ReplyParser", "Tokenizer", "ToolCall", "generate", "stream"]

if TYPE_CHECKING:
    from specjax.text._generate import generate, stream
    from specjax.text._generation import Generation
else:
    # These need JAX, which the command's checks of its input should not wait for.
    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(importlib.import_module("specjax.text._generate"), name)
        raise AttributeError(f"module 'specjax.text' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
