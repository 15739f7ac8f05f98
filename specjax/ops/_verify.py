"""Greedy verification of a draft tree, and truncation of the accepted tokens."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import Indices, first_true, follow, ints, take
from specjax.ops._pallas import verify as kernels
from specjax.ops._tree import check_nodes


class Accepted(NamedTuple):
    """What one round emits. Both lists hold `count` entries, then -1.

    Attributes:
        tokens: int32 [B, A], the accepted drafts, then one token from the target.
        count: int32 [B].
        path: int32 [B, A]; `path[j]` is the node that *predicted* `tokens[j]`, so it starts at 0.
    """

    tokens: jax.Array
    count: jax.Array  # type: ignore[assignment]
    path: jax.Array


def verify_greedy(
    tokens: Indices,
    parents: Indices,
    target_tokens: Indices,
    *,
    valid: Indices | None = None,
    forced: ArrayLike | None = None,
    max_depth: int | None = None,
    implementation: Implementation = None,
) -> Accepted:
    """Walks from the root for as long as a child holds the token that the target chose.

    Among siblings with the same token the lowest-numbered wins, with no backtracking. A node
    that `build_tree` would drop is never entered, and an invalid root gives a count of 0.

    Args:
        tokens: integers [B, N], the token at each node.
        parents: integers [B, N].
        target_tokens: integers [B, N], the target's choice *after* each node. A negative one
            matches no child, and is emitted as the last token.
        valid: bool [B, N], or integers [B] for how many leading nodes are valid.
        forced: bool [B, N]. A flagged child is accepted whatever the target chose.
        max_depth: the most drafts to accept; A is `max_depth + 1`, by default N.
    """
    arguments = Arguments()
    tokens, parents, valid, width = parse_tree(arguments, tokens, parents, valid, max_depth)
    target_tokens = arguments.indices("target_tokens", target_tokens, "B N")
    if forced is None:
        forced = jnp.zeros(tokens.shape, bool)
    return dispatch(
        implementation,
        tokens,
        parents,
        target_tokens,
        valid,
        arguments.flags("forced", forced, "B N"),
        xla=functools.partial(_verify_xla, width=width),
        ffi=functools.partial(_verify_ffi, width=width),
        pallas=lambda *arrays: Accepted(*kernels.verify_greedy(*arrays, width=width)),
    )


def parse_tree(
    arguments: Arguments, tokens: Any, parents: Any, valid: Any, max_depth: int | None
) -> tuple[jax.Array, jax.Array, jax.Array, int]:
    """Tokens, parents and validity [B, N], and the width of an `Accepted`."""
    tokens = arguments.indices("tokens", tokens, "B N")
    parents = arguments.indices("parents", parents, "B N")
    nodes = tokens.shape[1]
    check_nodes("tokens", nodes)
    if valid is None:
        valid = jnp.ones(tokens.shape, bool)
    elif jnp.asarray(valid).ndim == 1:
        counts = arguments.indices("valid", valid, "B")
        valid = jnp.arange(nodes, dtype=jnp.int32)[None] < counts[:, None]
    depth = nodes - 1 if max_depth is None else static_int("max_depth", max_depth, 0, MAX_NODES - 1)
    return tokens, parents, arguments.flags("valid", valid, "B N"), depth + 1


@functools.partial(jax.jit, static_argnames="width")
def _verify_xla(
    tokens: jax.Array,
    parents: jax.Array,
    target_tokens: jax.Array,
    valid: jax.Array,
    forced: jax.Array,
    width: int,
) -> Accepted:
    node = jnp.arange(tokens.shape[1], dtype=jnp.int32)
    parents = jnp.where(valid & (parents < node[None]), parents, -1)
    is_child = parents[:, None] == node[None, :, None]
    agrees = (tokens[:, None] == target_tokens[..., None]) & (tokens[:, None] >= 0)
    forced_child = first_true(is_child & forced[:, None])
    successor = jnp.where(forced_child >= 0, forced_child, first_true(is_child & agrees))
    emitted = jnp.where(forced_child >= 0, take(tokens, forced_child), target_tokens)
    path = jnp.where(valid[:, :1], follow(successor, width), -1)
    return Accepted(take(emitted, path), (path >= 0).sum(axis=1, dtype=jnp.int32), path)


def _verify_ffi(*arrays: jax.Array, width: int) -> Accepted:
    batch = len(arrays[0])
    results = ints(batch, width), ints(batch), ints(batch, width)
    return Accepted(*native.call("verify_greedy", results, *arrays))


def truncate(
    accepted: Accepted,
    budget: Indices,
    eos_token_ids: Indices = (),
    *,
    implementation: Implementation = None,
) -> tuple[Accepted, jax.Array]:
    """Cuts each request's tokens at its budget and after its first EOS.

    Call it before `commit_kv`, so that the cache never runs ahead of the text.

    Args:
        accepted: from `verify_greedy`.
        budget: integers [B], how many more tokens each request may emit.
        eos_token_ids: integers [E]. Negative ids match nothing, so they can serve as padding.

    Returns:
        What is left, and bool [B]: whether its last token is an EOS.
    """
    arguments = Arguments()
    return dispatch(
        implementation,
        *parse_accepted(arguments, accepted),
        arguments.indices("budget", budget, "B"),
        arguments.indices("eos_token_ids", eos_token_ids, "E"),
        xla=_truncate_xla,
        ffi=_truncate_ffi,
        pallas=_truncate_pallas,
    )


def parse_accepted(arguments: Arguments, accepted: Any) -> Accepted:
    if not isinstance(accepted, Accepted):
        raise TypeError(f"accepted must be an Accepted, got {type(accepted).__name__}")
    return Accepted(
        arguments.indices("accepted.tokens", accepted.tokens, "B A"),
        arguments.indices("accepted.count", accepted.count, "B"),
        arguments.indices("accepted.path", accepted.path, "B A"),
    )


def first_entries(tokens: jax.Array, count: jax.Array, path: jax.Array) -> Accepted:
    """Keeps the first `count` [B] entries of `tokens` and `path` [B, A]; the rest become -1."""
    kept = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None] < count[:, None]
    return Accepted(jnp.where(kept, tokens, -1), count, jnp.where(kept, path, -1))


@jax.jit
def _truncate_xla(
    tokens: jax.Array, count: jax.Array, path: jax.Array, budget: jax.Array, eos: jax.Array
) -> tuple[Accepted, jax.Array]:
    column = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    count = jnp.minimum(count, budget).clip(0, tokens.shape[1])
    is_eos = (tokens[..., None] == eos[None, None]).any(axis=-1) & (tokens >= 0)
    first_eos = first_true(is_eos & (column < count[:, None]))
    count = jnp.where(first_eos >= 0, first_eos + 1, count)
    return first_entries(tokens, count, path), first_eos >= 0


def _truncate_ffi(tokens: jax.Array, *rest: jax.Array) -> tuple[Accepted, jax.Array]:
    batch, width = tokens.shape
    flag = jax.ShapeDtypeStruct((batch,), bool)
    results = ints(batch, width), ints(batch), ints(batch, width), flag
    *accepted, hit_eos = native.call("truncate", results, tokens, *rest)
    return Accepted(*accepted), hit_eos


def _truncate_pallas(*arrays: jax.Array) -> tuple[Accepted, jax.Array]:
    accepted, hit_eos = kernels.truncate(*arrays)
    return Accepted(*accepted), hit_eos
