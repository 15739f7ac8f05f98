"""What a target makes of given texts: each token's logprob, or the logits after the last."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from specjax import _targets
from specjax._backends.dispatch import Implementation, check_implementation
from specjax._capabilities import TargetCapabilities
from specjax._engine.generate import init
from specjax._engine.score_passes import Scorer, Shape, replicas
from specjax._engine.score_plan import Trie, plan
from specjax._protocols import Target
from specjax._sharding.mesh import OnMesh
from specjax._state.logprobs import parse_logprobs
from specjax._state.state import State
from specjax._targets import chain, chunk_width, forward, is_paged, reserve
from specjax._util.checks import Arguments, check_range, integers, is_traced
from specjax._util.padding import bucket
from specjax._util.records import record

_SMALLEST_CAPACITY = 128
_BATCHES = 32, 8  # the rows of the passes in which short texts run side by side


@record
class Scores:
    """The scores of texts, as NumPy arrays. Get one from `score`.

    Column j is for each text's token j, and L is the longest text's length. A first token follows
    nothing, so column 0 holds what the padding does.

    Attributes:
        logprobs: float32 [B, L], each token's log-probability given those before it; padding is 0.
        is_greedy: bool [B, L], whether it was the likeliest token, which in a tie is the lowest id.
            Padding is false.
        lengths: int32 [B], each text's tokens, the first included.
        top_tokens: int32 [B, L, k], the likeliest tokens there; -1 where there are none. This and
            the next are None unless asked for.
        top_logprobs: float32 [B, L, k]; -inf where there are none.
    """

    logprobs: np.ndarray
    is_greedy: np.ndarray
    lengths: np.ndarray
    top_tokens: np.ndarray | None = None
    top_logprobs: np.ndarray | None = None


def score(
    target: Target,
    texts: Any,
    *,
    lengths: Any = None,
    logprobs: int | None = None,
    implementation: Implementation = None,
) -> Scores:
    """Each token's log-probability given those before it, and whether it was the likeliest.

    A prefix that several texts have is computed once, so give them all in one call, in any order.
    The passes are planned on the host, so it cannot run under `jit` or `grad`.

    Args:
        target: the model.
        texts: lists of token ids, each within the model's context; or a right-padded array [B, L].
        lengths: [B], for an array of texts. Entries past a length are ignored.
        logprobs: k, to get the k likeliest alternatives to each token too.
        implementation: for its own operations; a model has its own.
    """
    _targets.require_target("target", target)
    check_implementation(implementation)
    # Under `jit` a new array is traced, even if every argument is a constant.
    if is_traced((target, jax.device_put(0))):
        raise _traced()
    vocab_size = _targets.vocab_size(target)
    k = parse_logprobs(logprobs, False, vocab_size)
    texts = _parse_texts(texts, lengths, vocab_size, _targets.limit(target, "max_context"))
    target = _without_pages(target)
    scores = _score(target, texts, k or 0, implementation)
    # A target's mask may let one text's NaN reach the others in its tree, or after it in its cache.
    for row in np.flatnonzero(np.isnan(scores.logprobs).any(1)) if len(texts) > 1 else ():
        alone = _score(target, [texts[row]], k or 0, implementation)
        for name in ("logprobs", "is_greedy", "top_tokens", "top_logprobs"):
            getattr(scores, name)[row, : len(texts[row])] = getattr(alone, name)[0]
    return dataclasses.replace(scores, top_tokens=None, top_logprobs=None) if k is None else scores


def _score(
    target: Target, texts: list[np.ndarray], k: int, implementation: Implementation
) -> Scores:
    trie, lengths = Trie(texts, replicas(target)), np.array(list(map(len, texts)), np.int32)
    context = _targets.limit(target, "max_context")
    capacity = min(bucket(int(lengths.max()), _SMALLEST_CAPACITY), context)
    width = chunk_width(target, 1, capacity, isolated=False)
    # A pool that holds each text may not hold a tree of them, or several side by side.
    paged = is_paged(target)
    jobs = plan(trie, width, trees=not (paged or TargetCapabilities(target).chains_only))
    scorer = Scorer(target, trie, k, implementation)
    for rows in () if paged else _BATCHES:
        narrow = chunk_width(target, rows, capacity, isolated=False)
        fits = [len(job) == 1 and len(job[0].nodes) <= narrow for job in jobs]
        if 2 * sum(fits) >= rows * replicas(target):
            short = [job for job, fit in zip(jobs, fits, strict=True) if fit]
            jobs = [job for job, fit in zip(jobs, fits, strict=True) if not fit]
            scorer.run(short, Shape(rows, narrow, 1 + narrow))
    if jobs:
        scorer.run(jobs, Shape(1, width, capacity + width))
    nodes = np.zeros((len(texts), lengths.max()), np.int32)  # node 0 is a root, with no score
    for row, own in zip(nodes, trie.texts, strict=True):
        row[: len(own)] = own
    top = scorer.top_tokens[nodes], scorer.top_logprobs[nodes]
    return Scores(scorer.logprobs[nodes], scorer.is_greedy[nodes], lengths, *top)


def _without_pages(target: Any) -> Target:
    """A built-in model with a dense cache, so that no pool is allocated, or copied at a fork."""
    if isinstance(target, OnMesh):
        return dataclasses.replace(target, tree=_without_pages(target.tree))  # type: ignore[return-value]
    method = TargetCapabilities(target)._without_pages
    # A wrapper that forwards its attributes must not be swapped for the model inside it.
    return method() if method and getattr(method, "__self__", None) is target else target


def _parse_texts(texts: Any, lengths: Any, vocab_size: int, context: int) -> list[np.ndarray]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be lists of token ids, got {type(texts).__name__}")
    if lengths is None and not isinstance(texts, jax.Array | np.ndarray):
        rows = [integers(Arguments(), f"texts[{i}]", row, "L") for i, row in enumerate(texts)]
    else:
        arguments = Arguments()
        rows = integers(arguments, "texts", texts, "B L")
        lengths = None if lengths is None else integers(arguments, "lengths", lengths, "B")
    if is_traced((rows, lengths)):
        raise _traced()
    if lengths is not None:
        check_range("lengths", lengths, 1, arguments.sizes["L"])
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    if len(rows) == 0:
        raise ValueError("texts must hold at least one text, got none")
    for i, row in enumerate(rows):
        if len(row) == 0:
            raise ValueError(f"texts[{i}] is empty; a text needs at least one token")
        if len(row) > context:
            raise ValueError(
                f"texts[{i}] has {len(row)} tokens, more than the model's context of {context}"
            )
        check_range(f"texts[{i}]", row, 0, vocab_size - 1, "an id in the vocabulary, ")
    return list(rows)


def _traced() -> TypeError:
    return TypeError(
        "score plans its passes on the host, so it cannot run under jit, vmap or grad: call it "
        "outside them. For logprobs to differentiate, call the target's forward"
    )


def logits_after(target: Target, tokens: Sequence[int]) -> np.ndarray:
    """float32 [V], from a pass of one node, as in plain decoding."""
    if len(tokens) == 1:
        state = init(target, None, [tokens], max_new_tokens=0)
    else:
        # With budget left it keeps its pages, and with no EOS nothing else ends it.
        state = init(target, None, [tokens[:-1]], max_new_tokens=2, eos_token_ids=())
    return np.asarray(_logits(target, state, np.array([tokens[-1:]], np.int32)), np.float32)


@jax.jit
def _logits(target: Target, state: State, token: jax.Array) -> jax.Array:
    block = chain(token, state.progress.committed, state.progress.committed * 0 + 1)
    cache, _ = reserve(target, state.cache, state.progress.committed + 1)
    return forward(target, cache, block)[0].logits[0, 0]
