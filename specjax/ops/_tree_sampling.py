"""SGLang's target-only sampling on a draft tree, which needs no draft probabilities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._util.checks import Arguments, is_traced, static_int
from specjax._util.indexing import Indices, first_true, follow, take
from specjax._util.random import draw_residual, probs_at, row_at, total_mass, uniforms_from
from specjax.ops._verify import Accepted, parse_tree


def verify_tree_sampling(
    tokens: Indices,
    parents: Indices,
    target_probs: ArrayLike,
    *,
    key: jax.Array | None = None,
    uniforms: ArrayLike | None = None,
    valid: Indices | None = None,
    threshold_single: ArrayLike = 1.0,
    threshold_acc: ArrayLike = 1.0,
    max_depth: int | None = None,
    implementation: Implementation = None,
) -> Accepted:
    """Walks from the root, entering each child with the probability that the target gives it.

    Where no child is entered, draws one of the other tokens. With both thresholds at 1 the tokens
    follow the target however the tree was made; lower ones accept more and *change the output*.
    A child that repeats a lower-numbered sibling's token is dropped with its subtree. Each row is
    divided by its sum, and one with a NaN or no mass gives the token -1, if the walk gets there.
    Every implementation runs the same XLA code.

    Args:
        tokens: integers [B, N], the token at each node.
        parents: integers [B, N].
        target_probs: floats [B, N, V], the target's distribution *after* each node.
        key: a key for each request, or one for all; not one that drew the drafts.
        uniforms: in place of `key`, floats [B, N + 1] in [0, 1). Column u chooses among the
            children of node u, and column N draws the last token.
        valid: bool [B, N], or integers [B] for how many leading nodes are valid.
        threshold_single: in [0, 1], a scalar or [B]. A child at least this likely always passes.
        threshold_acc: in [0, 1], a scalar or [B]. The children's probabilities are divided by it.
        max_depth: the most drafts to accept; A is `max_depth + 1`, by default N.
    """
    check_implementation(implementation)
    arguments = Arguments()
    tokens, parents, valid, width = parse_tree(arguments, tokens, parents, valid, max_depth)
    batch, nodes = tokens.shape
    return _verify(
        tokens,
        parents,
        valid,
        parse_target_probs(arguments, target_probs),
        uniforms_from(key, uniforms, batch, nodes + 1),
        parse_threshold("threshold_single", threshold_single, batch),
        parse_threshold("threshold_acc", threshold_acc, batch),
        width,
    )


def parse_target_probs(arguments: Arguments, value: Any) -> jax.Array:
    probs = arguments.floats("target_probs", value, "B N V").astype(jnp.float32)
    static_int("the last axis of target_probs", probs.shape[2], 1)
    return probs


def parse_threshold(name: str, value: Any, batch: int) -> jax.Array:
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if array.shape not in ((), (batch,)):
        raise ValueError(f"{name} must have shape [] or [B={batch}], got {list(array.shape)}")
    if not is_traced(value) and not ((array >= 0) & (array <= 1)).all():
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return jnp.broadcast_to(jnp.asarray(array, jnp.float32), (batch,))


def choose_children(
    children: jax.Array, chances: jax.Array, coins: jax.Array, single: jax.Array, acc: jax.Array
) -> jax.Array:
    """int32 [B, N]: the child that each node would accept, or -1.

    `children` [B, N, C] lists each node's in the order to try them, and `chances` [B, N, C] holds
    their probabilities, with 0 in the gaps.
    """
    covered = coins[..., None] < chances.cumsum(-1) / jnp.maximum(acc, 1e-9)[:, None, None]
    passes = (chances > 0) & (covered | (chances >= single[:, None, None]))
    return take(children, first_true(passes)[..., None])[..., 0]


def zero_tokens(probs: jax.Array, tokens: jax.Array) -> jax.Array:
    """`probs` [B, V] with 0 at `tokens` [B, C]."""
    at = probs.at[jnp.arange(len(probs), dtype=jnp.int32)[:, None], tokens]
    return at.set(0, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnames="width")
def _verify(
    tokens: jax.Array,
    parents: jax.Array,
    valid: jax.Array,
    probs: jax.Array,
    uniforms: jax.Array,
    single: jax.Array,
    acc: jax.Array,
    width: int,
) -> Accepted:
    node = jnp.arange(tokens.shape[1], dtype=jnp.int32)
    parents = jnp.where(valid & (parents < node[None]), parents, -1)
    duplicates = (parents[:, None] == parents[..., None]) & (tokens[:, None] == tokens[..., None])
    parents = jnp.where(first_true(duplicates) == node[None], parents, -1)
    is_child = parents[:, None] == node[None, :, None]
    children = jnp.where(is_child, node[None, None], -1)
    child_tokens = jnp.where(is_child, tokens[:, None], -1)

    total = total_mass(probs)
    chances = probs_at(probs, child_tokens) / total[..., None]
    successor = choose_children(children, chances, uniforms[:, :-1], single, acc)
    path = jnp.where(valid[:, :1], follow(successor, width), -1)
    count = (path >= 0).sum(1, dtype=jnp.int32)

    last = path.max(1).clip(0)
    # At the greatest depth no child was tried, so none is ruled out.
    rejected = jnp.where(count[:, None] < width, row_at(child_tokens, last), -1)
    row = row_at(probs, last)
    token = draw_residual(zero_tokens(row, rejected), row, uniforms[:, -1])
    token = jnp.where(row_at(total, last) > 0, token, -1)
    emitted = jnp.where(node[None] == last[:, None], token[:, None], take(tokens, successor))
    return Accepted(take(emitted, path), count, path)
