"""Calls any drafter, and checks that it and its proposals keep to the protocol."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._capabilities import DrafterCapabilities
from specjax._nn.experts import Experts
from specjax._protocols import Block, Drafter, Proposal, Setup
from specjax._targets import check_pytree
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import select
from specjax._util.records import rebuild


class DrafterCost(NamedTuple):
    """What a draft model or head does in a round."""

    weight_bytes: int  # that one of its passes reads
    nodes: int  # that such a pass runs for each request
    for_each_level: bool  # whether each level of the tree takes a pass
    droppable: bool = True  # false if a cheap drafter would stop with it


def weight_bytes(model: Any) -> int:
    """Of a mixture's experts, only as many count as one token goes through."""
    leaves = jax.tree.leaves(model)
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves if hasattr(leaf, "dtype"))
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Experts))
    mixtures = (node for node in nodes if isinstance(node, Experts))
    return held - sum(m.routed_bytes * (m.count - m.top_k) // m.count for m in mixtures)


def tree_shape(drafter: Drafter) -> tuple[int, int]:
    """Its nodes, and the most drafts on one path."""
    settings = "nodes", *DrafterCapabilities.static_names()
    check_pytree("drafter", drafter, ("init", "observe", "propose"), settings)
    nodes = static_int("the drafter's nodes", getattr(drafter, "nodes", None), 1, MAX_NODES)
    depth = DrafterCapabilities(drafter).depth
    return nodes, nodes - 1 if depth is None else static_int("the drafter's depth", depth, 0)


def taps_of(drafter: Drafter | None) -> tuple[int, ...]:
    taps = DrafterCapabilities(drafter).taps
    if not isinstance(taps, tuple):
        raise TypeError(f"the drafter's taps must be a tuple of integers, got {taps!r}")
    return tuple(static_int("each of the drafter's taps", tap, 0) for tap in taps)


def ignores_padding(drafter: Drafter) -> bool:
    return _is_built_in(drafter) and DrafterCapabilities(drafter)._ignores_padding


def can_skip_prefixes(drafter: Drafter) -> bool:
    return _is_built_in(drafter) and DrafterCapabilities(drafter)._skips_prefixes


def _is_built_in(drafter: Drafter) -> bool:
    """A user's subclass inherits a drafter's capabilities, but may have its own `observe`."""
    observe = getattr(drafter, "observe", None)
    return getattr(observe, "__module__", "").startswith("specjax.")


def request_taps(block: Block, drafter: Drafter | None) -> Block:
    """The block, asking for the hidden states that the drafter reads."""
    return dataclasses.replace(block, taps=taps_of(drafter))


def check_proposal(
    proposal: Proposal, batch: int, vocab_size: int, nodes: int | None = None
) -> Proposal:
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


def reset(drafter: Drafter, state: Any, which: jax.Array, setup: Setup) -> Any:
    """By the drafter's own `reset`, or else back to what `init` gives, where `which` [B] is true.

    A shape alone does not say which axis counts requests, but a second batch size does. An array
    that does not grow with the batch is shared by the requests, and is kept.
    """
    if (own := DrafterCapabilities(drafter).reset) is not None:
        return own(state, which)
    doubled = dataclasses.replace(setup, batch=2 * setup.batch)
    fresh = jax.tree.leaves(drafter.init(setup))
    larger = jax.tree.leaves(jax.eval_shape(lambda own: rebuild(drafter).init(own), doubled))
    leaves, structure = jax.tree.flatten(state)
    refusal = TypeError(
        f"cannot tell which part of {type(drafter).__name__}'s state is one request's: give it a"
        " method reset(state, rows)"
    )
    if not len(leaves) == len(fresh) == len(larger):
        raise refusal

    def cleared(old: jax.Array, new: jax.Array, large: jax.ShapeDtypeStruct) -> jax.Array:
        sizes = list(zip(jnp.shape(new), large.shape, strict=True))
        grown = [(one, two) for one, two in sizes if one != two]
        if not grown:
            return old
        if grown != [(setup.batch, doubled.batch)]:
            raise refusal
        return select(which, new, old, axis=sizes.index(grown[0]))

    return jax.tree.unflatten(structure, list(map(cleared, leaves, fresh, larger)))
