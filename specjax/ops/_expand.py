"""Growing a draft tree level by level, keeping its likeliest nodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import Indices, first_true, take


class Beam(NamedTuple):
    """The best tree so far, likeliest node first, so that every prefix of it is a tree too.

    Attributes:
        tokens: int32 [B, N].
        parents: int32 [B, N], -1 for the root and for unused nodes.
        chances: float32 [B, N], the product of the probabilities from the root; 0 if unused.
        frontier: int32 [B, W], the nodes to expand next, or -1.
        origins: int32 [B, W], the entry of the previous frontier that is each one's parent.
    """

    tokens: jax.Array
    parents: jax.Array
    chances: jax.Array
    frontier: jax.Array
    origins: jax.Array


def start_beam(
    roots: Indices, *, nodes: int, width: int, implementation: Implementation = None
) -> Beam:
    """A tree of `roots` [B] alone, with room for `nodes` nodes and a frontier of `width`."""
    check_implementation(implementation)
    roots = Arguments().indices("roots", roots, "B")
    shape = len(roots), static_int("nodes", nodes, 1, MAX_NODES)
    origins = jnp.zeros((len(roots), static_int("width", width, 1, MAX_NODES)), jnp.int32)
    return Beam(
        jnp.zeros(shape, jnp.int32).at[:, 0].set(roots),
        jnp.full(shape, -1, jnp.int32),
        jnp.zeros(shape, jnp.float32).at[:, 0].set(1),
        (origins - 1).at[:, 0].set(0),
        origins,
    )


def grow_beam(
    beam: Beam, tokens: Indices, probs: ArrayLike, *, implementation: Implementation = None
) -> Beam:
    """Adds a level: `tokens` [B, W, K] follow each frontier node with `probs` [B, W, K].

    Nodes are renumbered. A child never outranks its parent, even at a probability of 1, and one
    whose probability is NaN is left out. Once the frontier is all -1, no level can add a node.
    Every implementation runs the same XLA code.
    """
    check_implementation(implementation)
    (batch, nodes), width = beam.tokens.shape, beam.frontier.shape[1]
    arguments = Arguments(B=batch, W=width)
    tokens = arguments.indices("tokens", tokens, "B W K")
    probs = arguments.floats("probs", probs, "B W K").astype(jnp.float32)
    children = static_int("the last axis of tokens", tokens.shape[2], 1)

    def join(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.concatenate([old, jnp.broadcast_to(new, probs.shape).reshape(batch, -1)], 1)

    reach = take(beam.chances, beam.frontier).clip(0)[..., None]
    candidates = join(beam.chances, reach * jnp.where(probs > 0, probs.clip(max=1), 0))
    chances, kept = jax.lax.top_k(candidates, nodes)  # a parent comes first, so it wins a tie
    used = chances > 0
    old_parents = take(join(beam.parents, beam.frontier[..., None]), kept)
    parents = jnp.where(used, first_true(old_parents[..., None] == kept[:, None]), -1)
    is_new = used & (kept >= nodes)
    rank = jnp.where(is_new, is_new.cumsum(1, dtype=jnp.int32) - 1, -1)
    frontier = first_true(rank[:, None] == jnp.arange(width, dtype=jnp.int32)[None, :, None])
    origins = (take(kept, frontier) - nodes).clip(0) // children
    return Beam(take(join(beam.tokens, tokens), kept), parents, chances, frontier, origins)
