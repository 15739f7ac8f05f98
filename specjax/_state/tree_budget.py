"""The policy for a tree's size: the most expected tokens for a pass's cost."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._drafting import chances_or_shares
from specjax._protocols import Block, Target
from specjax._state.cost import MAX_COSTED_NODES
from specjax._util.devices import on_cpu
from specjax._util.records import record, static

_DECAY = 0.9  # of the acceptance counts, each round
_PRIOR_HITS = 0.25  # accepted drafts that a drafter is credited with at the start
_MIN_CALIBRATION = 0.05  # below this the drafter is asked only in probing rounds
_PROBE_EVERY = 8
_COMPUTE_BOUND_BATCH = 8  # requests
_COMPUTE_BOUND_PROBE_EVERY = 16
_COMPUTE_BOUND_WIDTH = 8  # nodes
_DRAFTING_COST = 8  # nodes of padding that cost as much as drafting for one request
_WORTH_COMPILING = 1.25  # the least speed-up for which an accelerator compiles one more width


def is_compute_bound(target: Target, batch: int) -> bool:
    """Whether the batch is so large that each further node costs time, so its trees stay small."""
    return TargetCapabilities(target).skips_padding and batch >= _COMPUTE_BOUND_BATCH


def compiled_widths(target: Target, costs: np.ndarray, batch: int, nodes: int) -> tuple[int, ...]:
    """The widths of block for which a round compiles the target's pass, ascending."""
    smaller: tuple[int, ...] = (1, 4, 16, 64, 256)
    if skips_padding := TargetCapabilities(target).skips_padding:
        # Padding costs no arithmetic, but in a large batch its logits are most of a pass's memory.
        smaller = (1, _COMPUTE_BOUND_WIDTH) if is_compute_bound(target, batch) else ()
    widths = (*(width for width in smaller if width < nodes), nodes)
    return widths if skips_padding or on_cpu() else _worth_compiling(widths, costs, batch)


def _worth_compiling(widths: tuple[int, ...], costs: np.ndarray, batch: int) -> tuple[int, ...]:
    """Leaves out each width that another nearly matches, however many drafts are accepted."""
    cost = {width: _pass_cost(costs, np.array(batch * width)) for width in widths}
    # A width must be able to beat the narrower ones, when all its drafts are accepted...
    useful = [widths[0]]
    for width in widths[1:]:
        if width / cost[width] >= _WORTH_COMPILING * useful[-1] / cost[useful[-1]]:
            useful.append(width)
        elif cost[width] < _WORTH_COMPILING * cost[useful[-1]]:
            useful[-1] = width
    # ...and the wider ones, when none is.
    kept = [useful.pop()]
    for width in reversed(useful):
        if cost[kept[0]] >= _WORTH_COMPILING * cost[width]:
            kept.insert(0, width)
    return tuple(kept)


def _pass_cost(costs: Any, nodes: Any) -> Any:
    """Of passes of so many `nodes` in all. NumPy arrays give a NumPy array."""
    return costs[nodes.clip(max=MAX_COSTED_NODES)] * (nodes / MAX_COSTED_NODES).clip(1)


@record
class TreeBudget:
    """Chooses each round's tree size, from the costs and the drafter's recent acceptance rate.

    That rate is measured on the depth-1 drafts. Checking them needs only the emitted token, so it
    goes on while no draft is run.
    """

    costs: jax.Array  # float32, by node count
    hits: jax.Array  # float32 []: a decaying count of rounds in which a depth-1 draft was right
    expected_hits: jax.Array  # float32 []: the same, as the drafter's chances predicted it
    step: jax.Array  # int32 []: rounds so far
    first_drafts: jax.Array  # int32 [B, N]: the last proposal's depth-1 tokens, else -1
    first_chance: jax.Array  # float32 [B]: the chance that one of them is right
    declined: jax.Array | None  # bool [], if compute-bound: no draft of the last proposal was run
    widths: tuple[int, ...] = static()  # from `compiled_widths`
    padding_cost: float = static(0.0)  # if compute-bound: the cost of a block one node wider

    @classmethod
    def start(
        cls, target: Target, costs: jax.Array, batch: int, nodes: int, widths: tuple[int, ...]
    ) -> "TreeBudget":
        prior, drafts = jnp.float32(_PRIOR_HITS), jnp.full((batch, nodes), -1, jnp.int32)
        declined, padding = None, 0.0
        if is_compute_bound(target, batch):
            declined, padding = jnp.bool(False), batch * TargetCapabilities(target)._padding_cost
        chance = jnp.zeros(batch, jnp.float32)
        return cls(costs, prior, prior, jnp.int32(0), drafts, chance, declined, widths, padding)

    def widths_up_to(self, nodes: int) -> tuple[int, ...]:
        """The compiled widths, for a tree of `nodes` nodes."""
        return tuple(sorted({min(width, nodes) for width in self.widths}))

    @property
    def calibration(self) -> jax.Array:
        """The measured acceptance rate over the predicted one, at most 1."""
        return jnp.minimum(self.hits / self.expected_hits, 1)

    @property
    def wants_drafts(self) -> jax.Array:
        """False while the drafter has long been wrong, or is `declined`, except in a probe."""
        wanted = (self.calibration >= _MIN_CALIBRATION) | (self.step % _PROBE_EVERY == 0)
        if self.declined is not None:
            wanted &= ~self.declined | (self.step % _COMPUTE_BOUND_PROBE_EVERY == 0)
        return wanted

    def choose_size(
        self, target: Target, block: Block, chances: jax.Array | None
    ) -> tuple["TreeBudget", jax.Array]:
        """Notes the depth-1 drafts, and returns how many leading nodes the batch should run."""
        depths, (batch, nodes) = block.depths, block.valid.shape
        # For a drafter that states no chances, the calibration is the chance of each step down.
        discount = self.calibration ** (depths.astype(jnp.float32) if chances is None else 1)
        chances = chances_or_shares(chances, depths, block.valid)
        gains = jnp.where(block.valid, jnp.where(depths == 0, 1, chances * discount), 0)

        if TargetCapabilities(target).skips_padding:
            sizes = np.arange(1, nodes + 1, dtype=np.int32)
            totals = block.valid.sum(0, dtype=jnp.int32).cumsum(dtype=jnp.int32)
        else:
            sizes = np.array(self.widths_up_to(nodes), np.int32)
            totals = jnp.asarray(batch * sizes)
        best = jnp.argmax(gains.sum(0).cumsum()[sizes - 1] / self._cost(totals, sizes))
        # A probing round runs at least the second smallest size.
        probing = (self.calibration < _MIN_CALIBRATION) & (self.step % _PROBE_EVERY == 0)
        best = jnp.where(probing, best.clip(1), best).clip(max=len(sizes) - 1)

        first = block.parents == 0
        return dataclasses.replace(
            self,
            first_drafts=jnp.where(first, block.tokens, -1),
            first_chance=jnp.where(first, chances, 0).sum(1).clip(max=1),
        ), jnp.asarray(sizes)[best]

    def note_declined(self, pruned: Block) -> "TreeBudget":
        """Notes whether `pruned` kept any of the drafts that `choose_size` was offered."""
        if self.declined is None:
            return self
        offered, kept = (self.first_drafts >= 0).any(), pruned.valid[:, 1:].any()
        declined = jnp.where(self.wants_drafts, offered & ~kept, self.declined)
        return dataclasses.replace(self, declined=declined)

    def calibrate(self, emitted: jax.Array) -> "TreeBudget":
        """Learns from the first token [B] that each request emitted, or -1."""
        known = (emitted >= 0) & (self.first_chance > 0)
        hits = (known & (self.first_drafts == emitted[:, None]).any(1)).sum(dtype=jnp.float32)
        expected = jnp.where(known, self.first_chance, 0).sum()
        decay = jnp.where(expected > 0, jnp.float32(_DECAY), 1)
        return dataclasses.replace(
            self,
            hits=decay * self.hits + hits,
            expected_hits=decay * self.expected_hits + expected + 1e-9,
            step=self.step + 1,
            first_chance=jnp.zeros_like(self.first_chance),
        )

    def _cost(self, totals: jax.Array, sizes: np.ndarray) -> jax.Array:
        """Of rounds that run `totals` nodes in all, from the first `sizes` of each tree."""
        cost = _pass_cost(self.costs, totals)
        if not self.padding_cost:
            return cost
        # Finished requests pay for padding too, which matters once most have finished.
        narrow, nodes = _COMPUTE_BOUND_WIDTH, self.first_drafts.shape[1]
        padding = (sizes > 1) * (_DRAFTING_COST + narrow) + (sizes > narrow) * (nodes - narrow)
        return cost + np.float32(self.padding_cost) * padding.astype(np.float32)
