"""A result as text, coloured by where each token came from."""

import html
import itertools
from typing import Any

from specjax._state.outputs import Result
from specjax.pictures._picture import (
    BLUE,
    MONOSPACE,
    ORANGE,
    Picture,
    element,
    figure,
    format_count,
    highlight,
)
from specjax.pictures._tokens import Decode, check_concrete, escape, parse_tokenizer, row_of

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
    result, decode = check_concrete("result", result, Result), parse_tokenizer(tokenizer)
    length = row_of(result.lengths, request)
    tokens, drafted = (row_of(x, request)[:length] for x in (result.tokens, result.drafted))
    runs = [(draft, len(list(run))) for draft, run in itertools.groupby(drafted)]
    pieces = _pieces(decode or _ids, tokens, list(itertools.accumulate(n for _, n in runs)))
    spans, plain = [], []
    for (draft, _), piece in zip(runs, pieces, strict=True):
        if piece := escape(piece, keep="\n\t"):
            style = highlight(BLUE if draft else ORANGE)
            spans.append(element("span", html.escape(piece), style=style))
            plain.append(f"⟦{piece}⟧" if draft else piece)
    caption = (
        f"{sum(drafted)} of {format_count(length, 'token')} drafted, "
        f"in {format_count(row_of(result.rounds, request), 'round')}"
    )
    key = [(BLUE, "accepted draft"), (ORANGE, "the target's own")]
    # Outside a `pre`, nbconvert shrinks a span of nothing but spaces to one.
    return Picture(figure(element("pre", *spans, style=_STYLE), caption, key), "".join(plain))


def _pieces(decode: Decode, tokens: list[int], ends: list[int]) -> list[str]:
    """Splits the text at the token counts `ends`. A character goes with its last token."""
    whole = decode(tokens)
    cuts = (_common_prefix_length(decode(tokens[:end]), whole) for end in ends)
    return [whole[a:b] for a, b in itertools.pairwise(itertools.accumulate(cuts, max, initial=0))]


def _ids(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def _common_prefix_length(start: str, whole: str) -> int:
    """How many characters they have in common. They differ, if at all, near the end of `start`."""
    while not whole.startswith(start):
        start = start[:-1]
    return len(start)
