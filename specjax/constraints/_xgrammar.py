"""Bitmasks for a tree, from XGrammar's matchers. It imports nothing of XGrammar's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax._protocols import Proposal
from specjax._util.checks import static_int


def xgrammar_bitmask(matchers: Sequence[Any], proposal: Proposal, vocab_size: int) -> np.ndarray:
    """The tokens that may follow each node, for the `bitmask` argument of `specjax.verify`.

    Args:
        matchers: an `xgrammar.GrammarMatcher` for each request, or None for no constraint. Each
            must have accepted every emitted token, the pending root included, and is left as it is.
        proposal: from `specjax.propose`.
        vocab_size: the target's V, which the matchers' `TokenizerInfo` must state too.

    Returns:
        int32 [B, N, ceil(V / 32)]. Nothing may follow a forbidden draft or an EOS.
    """
    words = -(-static_int("vocab_size", vocab_size, 1) // 32)
    tokens, parents, valid = map(np.asarray, (proposal.tokens, proposal.parents, proposal.valid))
    if len(matchers) != len(tokens):
        raise ValueError(
            f"matchers must have one entry for each of {len(tokens)} requests, got {len(matchers)}"
        )
    bitmask = np.zeros((*tokens.shape, words), np.int32)
    for request, matcher in enumerate(matchers):
        if matcher is None:
            bitmask[request] = -1
            continue
        drafts = valid[request] & (tokens[request] >= 0) & (tokens[request] < vocab_size)
        children: list[list[int]] = [[] for _ in drafts]
        for node, parent in enumerate(parents[request].tolist()):
            if drafts[node] and 0 <= parent < node:
                children[parent].append(node)
        _walk(matcher, tokens[request].tolist(), children, bitmask[request])
    return bitmask


def _walk(matcher: Any, tokens: list[int], children: list[list[int]], bitmask: np.ndarray) -> None:
    """Fills `bitmask` [N, W] depth first, rolling back on the way up."""
    pending, depth = [(0, 0)], 0
    try:
        while pending:
            node, level = pending.pop()
            if node:
                if depth >= level:
                    matcher.rollback(depth - level + 1)
                    depth = level - 1
                if not matcher.accept_token(tokens[node]):
                    continue
                depth = level
            if matcher.is_terminated():
                continue
            matcher.fill_next_token_bitmask(bitmask, node)
            # XGrammar prints a warning when it is offered a special token, so the mask goes first.
            pending += [
                (child, level + 1)
                for child in children[node]
                if int(bitmask[node, tokens[child] // 32]) >> tokens[child] % 32 & 1
            ]
    finally:
        if depth:
            matcher.rollback(depth)
