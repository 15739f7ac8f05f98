"""Jump-forward decoding: adds the text that a constraint fixes, and drops forbidden drafts."""

import jax
import jax.numpy as jnp

from specjax._grammar.automaton import FORBIDDEN
from specjax._grammar.constraint import LONGEST_RUN, Constraint
from specjax._protocols import Block, Proposal
from specjax._util.indexing import take

SPARE_NODES = LONGEST_RUN  # invalid nodes to pad a proposal with, so that no draft is displaced

# The text is certain, but the target may spell it with other tokens.
_CHANCE = 0.9


def jump_forward(constraint: Constraint, block: Block, chances: jax.Array | None) -> Proposal:
    """A tree of as many nodes as `block`, whose drafts have `chances`.

    Jump-forward tokens are about as likely as the draft that they follow, their anchor, so they
    come right after it. Drafts keep their order, and the last ones are dropped if there is no room.
    """
    batch, nodes = block.tokens.shape
    node = jnp.arange(nodes, dtype=jnp.int32)
    states = constraint.node_cursors(block).state
    runs = constraint.run(states)
    reused = block.valid & (block.tokens == take(runs[..., 0], block.parents))
    anchors = jnp.where(block.visible & ~reused[:, None], node[None, None], 0).max(-1)
    continued = (reused[:, None] & (block.parents[:, None] == node[None, :, None])).any(-1)

    # The candidates [B, N, 1 + LONGEST_RUN] are each node, followed by a chain of its run.
    def candidates(own: jax.Array, jumps: jax.Array) -> jax.Array:
        jumps = jnp.broadcast_to(jumps, runs.shape)
        return jnp.concatenate([own[..., None], jumps], -1).reshape(batch, -1)

    width, link = 1 + LONGEST_RUN, jnp.arange(LONGEST_RUN, dtype=jnp.int32)[None, None]
    kept = block.valid & ((states != FORBIDDEN) | (node[None] == 0))
    valid = candidates(kept, (runs >= 0) & ~continued[..., None])
    tokens = candidates(block.tokens, runs)
    parents = candidates(block.parents * width, node[None, :, None] * width + link)
    anchor = candidates(anchors, anchors[..., None])
    below = block.depths - take(block.depths, anchors)
    below = candidates(below, below[..., None] + 1 + link)

    rank = jnp.where(valid, anchor, nodes) * (nodes + width) + below
    chosen = jnp.argsort(rank, stable=True)[:, :nodes].astype(jnp.int32)
    valid, tokens, parents, anchor, below = (
        jnp.take_along_axis(field, chosen, 1) for field in (valid, tokens, parents, anchor, below)
    )
    parents = jnp.where(parents[..., None] == chosen[:, None], node[None, None], -1).max(-1)

    if chances is not None:
        each = jnp.asarray(1 if constraint.forces else _CHANCE, chances.dtype)
        chances = jnp.take_along_axis(chances.at[:, 0].set(1), anchor, 1)
        chances = jnp.where(valid, chances * each ** below.astype(chances.dtype), 0)
    return Proposal(jnp.where(valid, tokens, 0), jnp.where(valid, parents, -1), valid, chances)
