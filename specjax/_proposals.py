"""Reading any drafter and its proposals, with neither taken on trust."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax._protocols import Block, Drafter, Proposal
from specjax._targets import check_pytree
from specjax.ops._checks import MAX_NODES, Arguments, static_int


def tree_shape(drafter: Drafter) -> tuple[int, int]:
    """Its nodes, and the most drafts on one path."""
    check_pytree(
        "drafter",
        drafter,
        ("init", "observe", "propose"),
        ("nodes", "depth", "reads_prompt_logits", "taps"),
    )
    nodes = static_int("the drafter's nodes", getattr(drafter, "nodes", None), 1, MAX_NODES)
    return nodes, static_int("the drafter's depth", getattr(drafter, "depth", nodes - 1), 0)


def taps_of(drafter: Drafter | None) -> tuple[int, ...]:
    taps = getattr(drafter, "taps", ())
    if not isinstance(taps, tuple):
        raise TypeError(f"the drafter's taps must be a tuple of integers, got {taps!r}")
    return tuple(static_int("each of the drafter's taps", tap, 0) for tap in taps)


def tapped(block: Block, drafter: Drafter | None) -> Block:
    """The block, asking for the hidden states that the drafter reads."""
    return dataclasses.replace(block, taps=taps_of(drafter))


def checked(proposal: Proposal, batch: int, vocab_size: int, nodes: int | None = None) -> Proposal:
    if not isinstance(proposal, Proposal):
        raise TypeError(f"a proposal must be a specjax.Proposal, got {type(proposal).__name__}")
    arguments = Arguments(B=batch, V=vocab_size, **({"N": nodes} if nodes else {}))
    chances, probs = proposal.chances, proposal.probs
    return Proposal(
        arguments.indices("proposal.tokens", proposal.tokens, "B N"),
        arguments.indices("proposal.parents", proposal.parents, "B N"),
        arguments.flags("proposal.valid", proposal.valid, "B N"),
        None if chances is None else arguments.floats("proposal.chances", chances, "B N"),
        None if probs is None else arguments.floats("proposal.probs", probs, "B N V"),
    )


def chances_or_shares(chances: jax.Array | None, depths: jax.Array, valid: jax.Array) -> jax.Array:
    """float32 [B, N] from 0 to 1. Where a drafter gives none, the nodes of a level share 1."""
    if chances is not None:
        return jnp.where(chances > 0, chances.clip(max=1), 0).astype(jnp.float32)
    level = (depths[..., None] == depths[:, None]) & valid[:, None]
    return 1 / level.sum(-1, dtype=jnp.float32).clip(1)
