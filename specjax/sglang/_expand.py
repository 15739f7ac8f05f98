"""EAGLE's tree expansion: a beam of K drafts a step, then the best N - 1 of all that it saw."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._backends import native
from specjax._backends.dispatch import Implementation, check_implementation, dispatch
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import Indices, ints


class DraftStep(NamedTuple):
    """One step's candidates (K at the first step, then K * K) and the K that go on.

    Attributes:
        tokens: int32 [B, K], what to feed the draft model next.
        scores: float32 [B, K], the product of the probabilities from the root to each.
        sources: int32 [B, K], the entry of the step before whose hidden state goes with each.
        chosen: int32 [B, K], which of the candidates they are.
        candidate_tokens: int32 [B, K] or [B, K * K].
        candidate_scores: float32, of the same shape.
    """

    tokens: jax.Array
    scores: jax.Array
    sources: jax.Array
    chosen: jax.Array
    candidate_tokens: jax.Array
    candidate_scores: jax.Array


class Expansion(NamedTuple):
    """The drafts that were chosen for each request's tree.

    Attributes:
        parent_list: [B, K * (D - 1) + 1], or [B, 0] if D is 1. Candidate c's parent is in column
            `c // K`.
        selected_index: [B, N - 1], the ids of the best candidates, ascending.
        draft_tokens: [B, N - 1], their tokens, *without* the root.
    """

    parent_list: jax.Array
    selected_index: jax.Array
    draft_tokens: jax.Array


def select_top_k_tokens(
    topk_p: ArrayLike,
    topk_index: Indices,
    scores: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> DraftStep:
    """One step of `eagle_expand`, for callers who run the draft model in between.

    Args:
        topk_p: floats [B, K] at the first step. Later [B, K, K]: the probabilities, not their
            logarithms, of the best continuations of each of the last step's `tokens`.
        topk_index: integers of the same shape, their tokens.
        scores: the last step's `scores`; None at the first.
    """
    check_implementation(implementation)
    arguments = Arguments()
    shape = "B K" if scores is None else "B K K"
    probs = arguments.floats("topk_p", topk_p, shape).astype(jnp.float32)
    tokens = arguments.indices("topk_index", topk_index, shape)
    static_int("K, the last axis of topk_p,", arguments.sizes["K"], 1, MAX_NODES)
    if scores is None:
        return _first_step(probs, tokens)
    scores = arguments.floats("scores", scores, "B K").astype(jnp.float32)
    return _next_step(probs, tokens, scores, implementation)


def organize_draft_results(
    steps: Sequence[DraftStep], *, draft_token_num: int, implementation: Implementation = None
) -> Expansion:
    """The end of `eagle_expand`, from all D results of `select_top_k_tokens`, in order."""
    if isinstance(steps, DraftStep) or not all(isinstance(step, DraftStep) for step in steps):
        raise TypeError("steps must be a list of the results of select_top_k_tokens")
    if not steps:
        raise ValueError("steps must hold at least one step, got none")
    batch, topk = steps[0].chosen.shape
    for i, step in enumerate(steps):
        shape = f"{batch} {topk * topk if i else topk}"
        Arguments().shape(f"steps[{i}].candidate_scores", step.candidate_scores.shape, shape)
    return _organize(
        jnp.concatenate([step.candidate_scores for step in steps], axis=1),
        jnp.concatenate([step.candidate_tokens for step in steps], axis=1),
        jnp.stack([step.chosen for step in steps], axis=1),
        _parse_nodes(draft_token_num, topk, len(steps)),
        implementation,
    )


def eagle_expand(
    first_p: ArrayLike,
    first_index: Indices,
    step_p: ArrayLike,
    step_index: Indices,
    *,
    draft_token_num: int,
    implementation: Implementation = None,
) -> Expansion:
    """Chooses a tree's drafts from what the draft model gave at each of D steps.

    Candidates are numbered in the order in which they are made. Ties go to the lower id and NaN
    ranks last, so probabilities of at most 1 always give a connected tree.

    Args:
        first_p: floats [B, K], the best probabilities after the root.
        first_index: integers [B, K], their tokens.
        step_p: floats [D - 1, B, K, K]; `[s, b, f]` continues entry f of step s's best K.
        step_index: integers [D - 1, B, K, K], their tokens.
        draft_token_num: N, from 2 to K + (D - 1) * K * K + 1.
    """
    arguments = Arguments()
    arrays = (
        arguments.floats("first_p", first_p, "B K").astype(jnp.float32),
        arguments.indices("first_index", first_index, "B K"),
        arguments.floats("step_p", step_p, "D-1 B K K").astype(jnp.float32),
        arguments.indices("step_index", step_index, "D-1 B K K"),
    )
    topk = static_int("K, the last axis of first_p,", arguments.sizes["K"], 1, MAX_NODES)
    nodes = _parse_nodes(draft_token_num, topk, arguments.sizes["D-1"] + 1)
    check_implementation(implementation)
    return _expand(*arrays, nodes, implementation)


def count_candidates(topk: int, depth: int) -> int:
    return topk + (depth - 1) * topk * topk


def _parse_nodes(draft_token_num: int, topk: int, depth: int) -> int:
    most = min(count_candidates(topk, depth) + 1, MAX_NODES)
    return static_int("draft_token_num", draft_token_num, 2, most)


@functools.partial(jax.jit, static_argnames=("nodes", "implementation"))
def _expand(
    first_p: jax.Array,
    first_index: jax.Array,
    step_p: jax.Array,
    step_index: jax.Array,
    nodes: int,
    implementation: Implementation,
) -> Expansion:
    def advance(scores: jax.Array, draft: tuple[jax.Array, ...]) -> tuple[jax.Array, DraftStep]:
        step = _next_step(draft[0], draft[1], scores, implementation)
        return step.scores, step

    def in_order(first: jax.Array, later: jax.Array) -> jax.Array:
        return jnp.concatenate([first, jax.lax.collapse(later.swapaxes(0, 1), 1)], axis=1)

    first = _first_step(first_p, first_index)
    _, later = jax.lax.scan(advance, first_p, (step_p, step_index))
    return _organize(
        in_order(first.candidate_scores, later.candidate_scores),
        in_order(first.candidate_tokens, later.candidate_tokens),
        jnp.concatenate([first.chosen[:, None], later.chosen.swapaxes(0, 1)], axis=1),
        nodes,
        implementation,
    )


def _first_step(probs: jax.Array, tokens: jax.Array) -> DraftStep:
    chosen = jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
    return DraftStep(tokens, probs, jnp.zeros_like(chosen), chosen, tokens, probs)


def _next_step(
    probs: jax.Array, tokens: jax.Array, scores: jax.Array, implementation: Implementation
) -> DraftStep:
    topk = scores.shape[1]
    scores = jax.lax.collapse(scores[..., None] * probs, 1)
    tokens = jax.lax.collapse(tokens, 1)
    chosen = _top_k_indices(scores, topk, implementation)
    kept_tokens, kept_scores = (jnp.take_along_axis(x, chosen, axis=1) for x in (tokens, scores))
    return DraftStep(kept_tokens, kept_scores, chosen // topk, chosen, tokens, scores)


def _organize(
    scores: jax.Array,
    tokens: jax.Array,
    chosen: jax.Array,
    nodes: int,
    implementation: Implementation,
) -> Expansion:
    batch, depth, topk = chosen.shape
    selected = jnp.sort(_top_k_indices(scores, nodes - 1, implementation), axis=1)
    first_ids = [count_candidates(topk, step) if step else 0 for step in range(depth - 1)]
    frontiers = chosen[:, :-1] + jnp.array(first_ids, jnp.int32)[None, :, None]
    root = jnp.full((batch, int(depth > 1)), -1, jnp.int32)
    parent_list = jnp.concatenate([root, jax.lax.collapse(frontiers, 1)], axis=1)
    return Expansion(parent_list, selected, jnp.take_along_axis(tokens, selected, axis=1))


def _top_k_indices(scores: jax.Array, count: int, implementation: Implementation) -> jax.Array:
    """The columns of the `count` highest scores, highest first."""
    # Platforms disagree on how NaN, -0 and subnormal numbers compare.
    scores = jnp.where(jnp.abs(scores) < jnp.finfo(jnp.float32).tiny, 0, scores)
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    return dispatch(
        implementation,
        scores,
        xla=lambda scores: jax.lax.top_k(scores, count)[1],
        ffi=lambda scores: native.call("sglang_best", ints(len(scores), count), scores),
    )
