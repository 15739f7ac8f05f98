"""A result as text, coloured by where each token came from."""

import html
import itertools
from typing import Any

from specjax._state.state import Result
from specjax.pictures._picture import (
    BLUE,
    MONOSPACE,
    ORANGE,
    Picture,
    counted,
    element,
    figure,
    highlight,
)
from specjax.pictures._tokens import Decode, concrete, escaped, read_decode, row_of

_STYLE = (
    f"font:13px/1.8 {MONOSPACE};white-space:pre-wrap;overflow-wrap:anywhere;word-break:normal;"
    "margin:0;padding:0;border:0;background:none;color:inherit"
)


def text(result: Result, tokenizer: Any = None, *, request: int = 0) -> Picture:
    """One request's output. As plain text, its accepted drafts stand in ⟦brackets⟧.

    Args:
        result: from `generate`, or `state.result()`.
        tokenizer: anything with `decode(ids)`, or such a function. Without one, ids are shown.
        request: its row in the batch.
    """
    result, decode = concrete("result", result, Result), read_decode(tokenizer)
    length = row_of(result.lengths, request)
    tokens, drafted = (row_of(x, request)[:length] for x in (result.tokens, result.drafted))
    runs = [(draft, len(list(run))) for draft, run in itertools.groupby(drafted)]
    pieces = _pieces(decode or _ids, tokens, list(itertools.accumulate(n for _, n in runs)))
    spans, plain = [], []
    for (draft, _), piece in zip(runs, pieces, strict=True):
        if piece := escaped(piece, keep="\n\t"):
            style = highlight(BLUE if draft else ORANGE)
            spans.append(element("span", html.escape(piece), style=style))
            plain.append(f"⟦{piece}⟧" if draft else piece)
    caption = (
        f"{sum(drafted)} of {counted(length, 'token')} drafted, "
        f"in {counted(row_of(result.rounds, request), 'round')}"
    )
    key = [(BLUE, "accepted draft"), (ORANGE, "the target's own")]
    # Outside a `pre`, nbconvert shrinks a span of nothing but spaces to one.
    return Picture(figure(element("pre", *spans, style=_STYLE), caption, key), "".join(plain))


def _pieces(decode: Decode, tokens: list[int], ends: list[int]) -> list[str]:
    """The text, cut after so many tokens. A character goes with the token that completes it."""
    whole = decode(tokens)
    cuts = (_shared(decode(tokens[:end]), whole) for end in ends)
    return [whole[a:b] for a, b in itertools.pairwise(itertools.accumulate(cuts, max, initial=0))]


def _ids(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def _shared(start: str, whole: str) -> int:
    """How many characters they have in common. They differ, if at all, near the end of `start`."""
    while not whole.startswith(start):
        start = start[:-1]
    return len(start)
