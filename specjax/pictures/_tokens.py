"""Reads one request out of a batch, and writes its tokens with safe escaping."""

import unicodedata
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from specjax._protocols import Block, Proposal
from specjax._state.outputs import Info
from specjax._util.checks import is_traced, static_int

Decode = Callable[[list[int]], str]

_LONGEST_LABEL = 20
# Unprintable, yet emoji and some scripts need them, and they can do no harm.
_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def check_concrete(name: str, value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be specjax's {wanted}, got {type(value).__name__}")
    if is_traced(value):
        raise TypeError("a picture reads values, so it cannot be made under jit")
    return value


def row_of(array: jax.Array, request: int) -> Any:
    return np.asarray(array)[static_int("request", request, 0, len(array) - 1)].tolist()


def get_tree(source: Info | Proposal | Block, request: int) -> tuple[list[int], dict[int, int]]:
    """The tokens, and the parent of each node that a round would run."""
    source = check_concrete("source", source, Info, Proposal, Block)
    tree = source.tree if isinstance(source, Info) else source
    tokens, parents, valid = (row_of(x, request) for x in (tree.tokens, tree.parents, tree.valid))
    kept = {0: -1} if valid[0] else {}
    for node, parent in enumerate(parents):
        if node and valid[node] and parent in kept and tokens[node] >= 0:
            kept[node] = parent
    return tokens, kept


def parse_tokenizer(tokenizer: Any) -> Decode | None:
    decode = getattr(tokenizer, "decode", tokenizer)
    if isinstance(tokenizer, str | bytes) or not (tokenizer is None or callable(decode)):
        raise TypeError(
            "tokenizer must have a decode method or be a function from a list of ids to text, "
            f"got {type(tokenizer).__name__}"
        )
    return decode


def escape(text: str, keep: str = "") -> str:
    """Spells out controls, direction overrides and whatever else cannot be printed."""
    return "".join(
        c if c.isprintable() or c in keep + _JOINERS else c.encode("unicode_escape").decode()
        for c in text
    )


def token_label(token: int, decode: Decode | None) -> str:
    """One line, with spaces made visible. A token that is no text by itself shows as `#id`."""
    if decode is None:
        return str(token)
    text = decode([token]) if token >= 0 else ""
    if not text or "\N{REPLACEMENT CHARACTER}" in text:
        return f"#{token}"
    text = escape(text).replace(" ", "\N{MIDDLE DOT}")
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def display_width(text: str) -> int:
    """Its width in a monospaced font."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
