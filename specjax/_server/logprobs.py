"""Logprobs in the two forms that OpenAI's endpoints give them."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.text import Tokenizer

_LEAST = -9999.0  # OpenAI's value for a token that is all but impossible. JSON has no -inf.


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float]]


def scored_tokens(
    tokens: Sequence[int], logprobs: Any, top_tokens: Any, top_logprobs: Any, k: int
) -> list[Scored]:
    """From arrays [L] and [L, K] that may be longer than `tokens`, and wider than `k`."""
    own, top = (np.fmax(x[: len(tokens)], _LEAST) for x in (logprobs, top_logprobs[:, :k]))
    rows = zip(tokens, own.tolist(), top_tokens[:, :k].tolist(), top.tolist(), strict=False)
    return [
        Scored(token, logprob, [pair for pair in zip(ids, values, strict=True) if pair[0] >= 0])
        for token, logprob, ids, values in rows
    ]


def chat_logprobs(tokenizer: Tokenizer, scored: list[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = tokenizer.token_bytes(token)
        return {"token": _name(data), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top]}
        for token, logprob, top in scored
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Those of one choice, piece by piece. Offsets count characters from the prompt's start."""

    def __init__(self, tokenizer: Tokenizer, echoed: Sequence[int], length: int) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # The prompt's tokens may begin with a BOS or a space that its `length` characters lack.
        spelled = b"".join(map(tokenizer.token_bytes, echoed))
        self._offset = length - len(spelled.decode(errors="replace"))

    def __call__(self, scored: list[Scored]) -> dict[str, Any]:
        offsets = []
        for token, *_ in scored:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": [None if each.logprob is None else self._top(each) for each in scored],
            "text_offset": offsets,
        }

    def _top(self, scored: Scored) -> dict[str, float | None]:
        """It always holds the token itself. Of two with one spelling, the likelier stays."""
        top: dict[str, float | None] = {}
        for token, logprob in [*scored.top, (scored.token, scored.logprob)]:
            top.setdefault(self._name(token), logprob)
        return top

    def _name(self, token: int) -> str:
        return _name(self._tokenizer.token_bytes(token))


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
