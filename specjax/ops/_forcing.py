"""Overriding acceptance, to time a round or to keep a run in step with a reference."""

import jax
import jax.numpy as jnp

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._util.checks import Arguments, static_int
from specjax._util.indexing import Indices, first_true, take
from specjax.ops._tree import build_tree
from specjax.ops._verify import (
    Accepted,
    first_entries,
    parse_accepted,
    parse_tree,
    verify_greedy,
)


def force_length(
    tokens: Indices,
    parents: Indices,
    target_tokens: Indices,
    length: int,
    *,
    valid: Indices | None = None,
    max_depth: int | None = None,
    implementation: Implementation = None,
) -> tuple[Accepted, jax.Array]:
    """Emits `length - 1` drafts unchecked, then the target's token. The text is not the model's.

    The drafts are the path to the lowest-numbered valid node at depth `length - 1`; a draft with
    a negative token is not valid. `length` is static, and the rest is as for `verify_greedy`.

    Returns:
        The tokens, and bool [B]: whether there is such a node. Where there is none the count is 0.
    """
    tokens, parents, valid, width = parse_tree(Arguments(), tokens, parents, valid, max_depth)
    length = static_int("length", length, 1, min(width, tokens.shape[1]))
    valid &= (tokens >= 0).at[:, 0].set(True)
    tree = build_tree(parents, valid, implementation=implementation)
    end = first_true(tree.valid & (tree.depths == length - 1))
    ok = end >= 0
    on_path = tree.visible[jnp.arange(len(end), dtype=jnp.int32), end.clip(0)] & ok[:, None]
    accepted = verify_greedy(
        tokens,
        parents,
        target_tokens,
        valid=on_path,
        forced=on_path,
        max_depth=width - 1,
        implementation=implementation,
    )
    return accepted, ok


def force_reference(
    accepted: Accepted, reference: Indices, *, implementation: Implementation = None
) -> tuple[Accepted, jax.Array]:
    """Teacher forcing: the first token that differs from `reference` is replaced, and is the last.

    Call it before `commit_kv`. A token of -1 reports a fault, so it is never replaced. Every
    implementation runs the same XLA code.

    Args:
        accepted: from any rule.
        reference: integers [B, A], the tokens that this round should emit; -1 where any will do.

    Returns:
        What is left, and int32 [B]: the request's own token for the last position, or -1 if the
        count is 0.
    """
    check_implementation(implementation)
    arguments = Arguments()
    tokens, count, path = parse_accepted(arguments, accepted)
    reference = arguments.indices("reference", reference, "B A")

    count = count.clip(0, tokens.shape[1])
    column = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    differs = (column < count[:, None]) & (tokens >= 0) & (reference >= 0) & (tokens != reference)
    count = jnp.where(differs.any(1), first_true(differs) + 1, count)
    own = take(tokens, count[:, None] - 1)[:, 0]
    return first_entries(jnp.where(differs, reference, tokens), count, path), own
