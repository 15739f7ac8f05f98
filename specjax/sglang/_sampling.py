"""Target-only tree sampling over SGLang's child and sibling links."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import Indices, follow, take, within
from specjax._util.random import draw, parse_uniforms, probs_at, row_at
from specjax.ops._tree_sampling import (
    choose_children,
    parse_target_probs,
    parse_threshold,
    zero_tokens,
)
from specjax.sglang._verify import Verified, parse_links


def tree_speculative_sampling_target_only(
    candidates: Indices,
    retrive_index: Indices,
    retrive_next_token: Indices,
    retrive_next_sibling: Indices,
    uniform_samples: ArrayLike,
    uniform_samples_for_final_sampling: ArrayLike,
    target_probs: ArrayLike,
    draft_probs: ArrayLike | None = None,
    *,
    num_spec_step: int,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    implementation: Implementation = None,
) -> Verified:
    """Walks from the root, entering each child with the probability that the target gives it.

    The links and the results are those of `verify_tree_greedy`. The tokens follow the target if
    both thresholds are 1 and no siblings share a token. As in SGLang 1.0.1, nothing here checks
    that, nor looks for NaN, and a last row with no weight gives token V - 1;
    `specjax.ops.verify_tree_sampling` guards against all three. Every implementation runs the
    same XLA code.

    Args:
        candidates, retrive_index, retrive_next_token, retrive_next_sibling: integers [B, N].
        uniform_samples: floats [B, N] in [0, 1), one coin for all the children of each *node*.
        uniform_samples_for_final_sampling: floats [B] in [0, 1).
        target_probs: floats [B, N, V], addressed by node, not by flat index.
        draft_probs: floats [B, N, V], subtracted for the last draw; zeros in SGLang and by default.
        num_spec_step: S, the most nodes on a path, root included.
        threshold_single: in [0, 1]. A child at least this likely always passes.
        threshold_acc: in [0, 1]. The children's probabilities are divided by it.
    """
    check_implementation(implementation)
    arguments = Arguments()
    tree = parse_links(
        arguments, candidates, retrive_index, retrive_next_token, retrive_next_sibling
    )
    batch = len(tree[0])
    return _sample(
        *tree,
        parse_uniforms(arguments, "uniform_samples", uniform_samples, "B N"),
        parse_uniforms(
            arguments, "uniform_samples_for_final_sampling", uniform_samples_for_final_sampling, "B"
        ),
        parse_target_probs(arguments, target_probs),
        None if draft_probs is None else arguments.floats("draft_probs", draft_probs, "B N V"),
        parse_threshold("threshold_single", threshold_single, batch),
        parse_threshold("threshold_acc", threshold_acc, batch),
        static_int("num_spec_step", num_spec_step, 1, MAX_NODES),
    )


def _at(values: jax.Array, lists: jax.Array) -> jax.Array:
    """`values` [B, N] at the nodes `lists` [B, N, C]."""
    batch, nodes, size = lists.shape
    return take(values, lists.reshape(batch, nodes * size)).reshape(lists.shape)


def _child_lists(first_child: jax.Array, next_sibling: jax.Array) -> jax.Array:
    """int32 [B, N, N]: each node's children in link order, found by doubling."""
    lists, nodes = first_child[..., None], first_child.shape[1]
    while lists.shape[2] < nodes:
        lists = jnp.concatenate([lists, _at(next_sibling, lists)], axis=2)
        next_sibling = take(next_sibling, next_sibling)
    return lists[..., :nodes]


@functools.partial(jax.jit, static_argnames="width")
def _sample(
    candidates: jax.Array,
    flat_index: jax.Array,
    first_child: jax.Array,
    next_sibling: jax.Array,
    coins: jax.Array,
    final_coins: jax.Array,
    probs: jax.Array,
    draft_probs: jax.Array | None,
    single: jax.Array,
    acc: jax.Array,
    width: int,
) -> Verified:
    flat_index = jnp.where(within(flat_index, flat_index.size), flat_index, -1)
    children = _child_lists(first_child, next_sibling)
    child_tokens = _at(jnp.where(flat_index >= 0, candidates, -1), children)
    successor = choose_children(children, probs_at(probs, child_tokens), coins, single, acc)
    path = jnp.where(flat_index[:, :1] >= 0, follow(successor, width), -1)
    drafts = (path >= 0).sum(1, dtype=jnp.int32) - 1

    last = row_at(path, drafts.clip(0)).clip(0)
    row = row_at(probs, last)
    left = row if draft_probs is None else row - row_at(draft_probs, last).astype(jnp.float32)
    left = zero_tokens(left.clip(0), row_at(child_tokens, last))
    token = draw(jnp.where(drafts[:, None] == width - 1, row, left), final_coins)
    token = jnp.where(token >= 0, token, probs.shape[2] - 1)

    is_last = jnp.arange(candidates.shape[1], dtype=jnp.int32)[None] == last[:, None]
    emitted = jnp.where(is_last, token[:, None], take(candidates, successor))
    accept_index = take(flat_index, path)
    at = jnp.full(flat_index.size, -1, jnp.int32).at[accept_index]
    predicts = at.set(take(emitted, path), mode="drop", wrap_negative_indices=False)
    return Verified(predicts, accept_index, drafts)
