"""How often each request's drafts have lately been right."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax._protocols import Block
from specjax._util.indexing import select
from specjax._util.records import record

_DECAY = 0.95  # of the counts, each round
_PRIOR_HITS = 0.5  # for the calibration: predicted hits that a new request is credited with
_PRIOR_ROUNDS, _PRIOR_RATE, _HIGH_PRIOR_RATE = 2.0, 0.65, 0.95  # the same, for the rate


@record
class AcceptanceRate:
    """Decaying counts, float32 [B], of the rounds in which a depth-1 draft was right.

    Checking those drafts needs only the emitted token, so it goes on while none is run.
    """

    rounds: jax.Array  # that had a draft
    hits: jax.Array
    expected_hits: jax.Array  # as the drafter's chances predicted them
    all_rounds: jax.Array  # these two do not decay
    all_hits: jax.Array
    drafts: jax.Array  # int32 [B, N]: the last proposal's depth-1 tokens, else -1
    chance: jax.Array  # float32 [B]: that one of those is right

    @classmethod
    def start(cls, batch: int, nodes: int) -> "AcceptanceRate":
        zeros = jnp.zeros(batch, jnp.float32)
        return cls(
            zeros, zeros, zeros, zeros, zeros, jnp.full((batch, nodes), -1, jnp.int32), zeros
        )

    def reset(self, rows: jax.Array) -> "AcceptanceRate":
        return jax.tree.map(lambda *both: select(rows, *both), self.start(*self.drafts.shape), self)

    @property
    def calibration(self) -> jax.Array:
        """The measured rate over the predicted one, at most 1."""
        prior = _PRIOR_HITS * (1 - (1 - _DECAY) * self.rounds).clip(1e-6)  # it decays too
        return jnp.minimum((self.hits + prior) / (self.expected_hits + prior), 1)

    @property
    def recent(self) -> jax.Array:
        return (self.hits + _PRIOR_RATE * _PRIOR_ROUNDS) / (self.rounds + _PRIOR_ROUNDS)

    @property
    def optimistic(self) -> jax.Array:
        """Over the whole request and from a high prior, so that a run of bad luck counts little."""
        return (self.all_hits + _HIGH_PRIOR_RATE * _PRIOR_ROUNDS) / (
            self.all_rounds + _PRIOR_ROUNDS
        )

    def note_drafts(self, block: Block, chances: jax.Array) -> "AcceptanceRate":
        first = block.parents == 0
        drafts = jnp.where(first, block.tokens, -1)
        return dataclasses.replace(
            self, drafts=drafts, chance=jnp.where(first, chances, 0).sum(1).clip(max=1)
        )

    def update(self, emitted: jax.Array) -> "AcceptanceRate":
        """With the first token [B] that each request emitted after `note_drafts`, or -1."""
        known = (emitted >= 0) & (self.chance > 0)
        hit = (self.drafts == emitted[:, None]).any(1).astype(jnp.float32)

        def add(count: jax.Array, new: jax.Array | float) -> jax.Array:
            return jnp.where(known, _DECAY * count + new, count)

        counts = add(self.rounds, 1), add(self.hits, hit), add(self.expected_hits, self.chance)
        totals = self.all_rounds + known, self.all_hits + known * hit
        return AcceptanceRate(*counts, *totals, self.drafts, jnp.zeros_like(self.chance))
