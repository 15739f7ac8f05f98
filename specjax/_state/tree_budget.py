"""How much of a proposal is worth running: the most expected tokens for a pass's cost."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._drafting import chances_or_shares
from specjax._protocols import Block, Target
from specjax._util.checks import Arguments, is_traced
from specjax._util.records import record, static

_MEMORY = 0.9  # the weight that the record so far keeps after each round
_BENEFIT_OF_DOUBT = 0.25  # hits that a drafter is credited with at the start
_IDLE_TRUST = 0.05  # below this the drafter is not even asked, but for probes
_PROBE_EVERY = 8
_CROWD = 8  # requests
_CROWD_PROBES_EVERY = 16
_CROWDS_TREE = 8  # nodes
_DRAFTING = 8  # nodes of padding that cost as much as drafting for one request


@record
class Cost:
    """The time of a round by the number of nodes in its pass, over the whole batch.

    Only ratios matter. Times between two entries are interpolated, and past the last one they
    continue along the last slope.

    Attributes:
        nodes: [K], ascending; K is at least 2.
        seconds: [K], the time for each.
    """

    nodes: Any
    seconds: Any


# Without a measurement: XLA's CPU matmul pays for every row, an accelerator's hardly for the first
# hundred.
_XLA_ON_CPU = Cost((1, 4, 8, 16, 32), (1.0, 1.2, 1.4, 1.8, 2.7))
_ACCELERATOR = Cost((1, 16, 64, 128, 256), (1.0, 1.05, 1.15, 1.4, 2.4))
_MOST_ROWS = 2048


def cost_table(cost: Cost | None, target: Target) -> np.ndarray:
    """The time for every row count up to `_MOST_ROWS`, so that no cost changes a shape."""
    if cost is None:
        cost = TargetCapabilities(target).cost
    if cost is None:
        cost = _XLA_ON_CPU if jax.default_backend() == "cpu" else _ACCELERATOR
    if not isinstance(cost, Cost):
        raise TypeError(f"cost must be a specjax.Cost, got {type(cost).__name__}")
    if is_traced(cost):
        raise TypeError("cost must be concrete: close over it instead of passing it through jit")
    rows, seconds = np.asarray(cost.nodes, float), np.asarray(cost.seconds, float)
    arguments = Arguments()
    arguments.shape("cost.nodes", rows.shape, "K")
    arguments.shape("cost.seconds", seconds.shape, "K")
    if len(rows) < 2 or not (np.diff(rows) > 0).all():
        raise ValueError(f"cost.nodes must be two or more ascending counts, got {rows.tolist()}")
    if not (np.isfinite(seconds) & (seconds > 0)).all():
        raise ValueError(f"cost.seconds must be positive and finite, got {seconds.tolist()}")
    every = np.arange(_MOST_ROWS + 1)
    slope = max(0, (seconds[-1] - seconds[-2]) / (rows[-1] - rows[-2]))
    table = np.interp(every, rows, seconds) + slope * (every - rows[-1]).clip(0)
    return (table / seconds[0]).astype(np.float32)


def is_compute_bound(target: Target, batch: int) -> bool:
    """Whether so many requests pay for a pass by the node that their trees will stay small."""
    return TargetCapabilities(target).skips_padding and batch >= _CROWD


def tree_sizes(target: Target, batch: int, nodes: int) -> tuple[int, ...]:
    """The shapes of pass that a round compiles."""
    smaller: tuple[int, ...] = (1, 4, 16, 64, 256)
    if TargetCapabilities(target).skips_padding:
        # Padding costs no arithmetic, but it has logits, and a crowd's are most of a pass's memory.
        smaller = (1, _CROWDS_TREE) if is_compute_bound(target, batch) else ()
    return (*(size for size in smaller if size < nodes), nodes)


@record
class TreeBudget:
    """How often the drafter's first guesses have lately been right, against its own estimate.

    Checking a first guess needs only the emitted token, so it goes on while no draft is run.
    """

    costs: jax.Array  # float32, by row count
    hits: jax.Array  # float32 []
    expected: jax.Array  # float32 []
    clock: jax.Array  # int32 []: rounds so far
    guesses: jax.Array  # int32 [B, N]: the root's children in the last proposal, else -1
    confidence: jax.Array  # float32 [B]: the chance that one of them is right
    declined: jax.Array | None  # bool [], for a crowd: no draft of the last proposal was run
    padding: float = static(0.0)  # for a crowd, the cost of one more node in every row's shape

    @classmethod
    def start(cls, target: Target, costs: jax.Array, batch: int, nodes: int) -> "TreeBudget":
        credit = jnp.float32(_BENEFIT_OF_DOUBT)
        guesses = jnp.full((batch, nodes), -1, jnp.int32)
        confidence = jnp.zeros(batch, jnp.float32)
        declined, padding = None, 0.0
        if is_compute_bound(target, batch):
            declined, padding = jnp.bool(False), batch * TargetCapabilities(target)._padding_cost
        return cls(costs, credit, credit, jnp.int32(0), guesses, confidence, declined, padding)

    @property
    def trust(self) -> jax.Array:
        return jnp.minimum(self.hits / self.expected, 1)

    @property
    def drafting(self) -> jax.Array:
        """False while the drafter has long been wrong, or is `declined`, except in a probe."""
        wanted = (self.trust >= _IDLE_TRUST) | self._probes
        if self.declined is not None:
            wanted &= ~self.declined | (self.clock % _CROWD_PROBES_EVERY == 0)
        return wanted

    @property
    def _probes(self) -> jax.Array:
        return self.clock % _PROBE_EVERY == 0

    def cost(self, rows: jax.Array, size: Any) -> jax.Array:
        """Of a round that runs so many `rows` from the first `size` nodes of each tree."""
        cost = self.costs[rows.clip(max=_MOST_ROWS)] * (rows / _MOST_ROWS).clip(1)
        if not self.padding:
            return cost
        # Requests that have ended pay too, which matters once most have.
        beyond = self.guesses.shape[1] - _CROWDS_TREE
        nodes = (size > 1) * (_DRAFTING + _CROWDS_TREE) + (size > _CROWDS_TREE) * beyond
        return cost + np.float32(self.padding) * nodes.astype(np.float32)

    def or_probe(self, best: jax.Array, choices: int) -> jax.Array:
        """The `best` of so many sizes, but in a probing round at least the second smallest."""
        probing = (self.trust < _IDLE_TRUST) & self._probes
        return jnp.where(probing, best.clip(1), best).clip(max=choices - 1)

    def choose(
        self, target: Target, block: Block, chances: jax.Array | None
    ) -> tuple["TreeBudget", jax.Array]:
        """Notes the first guesses, and returns how many leading nodes the batch should run."""
        depths, (batch, nodes) = block.depths, block.valid.shape
        # For a drafter that estimates nothing, trust is the chance of each step down.
        discount = self.trust ** (depths.astype(jnp.float32) if chances is None else 1)
        chances = chances_or_shares(chances, depths, block.valid)
        gains = jnp.where(block.valid, jnp.where(depths == 0, 1, chances * discount), 0)

        if TargetCapabilities(target).skips_padding:
            sizes = np.arange(1, nodes + 1, dtype=np.int32)
            rows = block.valid.sum(0, dtype=jnp.int32).cumsum(dtype=jnp.int32)
        else:
            sizes = np.array(tree_sizes(target, batch, nodes), np.int32)
            rows = jnp.asarray(batch * sizes)
        best = jnp.argmax(gains.sum(0).cumsum()[sizes - 1] / self.cost(rows, sizes))
        size = jnp.asarray(sizes)[self.or_probe(best, len(sizes))]

        first = block.parents == 0
        return dataclasses.replace(
            self,
            guesses=jnp.where(first, block.tokens, -1),
            confidence=jnp.where(first, chances, 0).sum(1).clip(max=1),
        ), size

    def running(self, block: Block) -> "TreeBudget":
        """Notes whether `block` kept any of the drafts that `choose` was offered."""
        if self.declined is None:
            return self
        offered, kept = (self.guesses >= 0).any(), block.valid[:, 1:].any()
        return dataclasses.replace(
            self, declined=jnp.where(self.drafting, offered & ~kept, self.declined)
        )

    def after(self, emitted: jax.Array) -> "TreeBudget":
        """Learns from the first token [B] that each request emitted, or -1."""
        judged = (emitted >= 0) & (self.confidence > 0)
        hits = (judged & (self.guesses == emitted[:, None]).any(1)).sum(dtype=jnp.float32)
        learned = self.learned(hits, jnp.where(judged, self.confidence, 0).sum())
        return dataclasses.replace(learned, confidence=jnp.zeros_like(self.confidence))

    def learned(self, hits: jax.Array, expected: jax.Array) -> "TreeBudget":
        """After a round whose first guesses had so many hits, and were `expected` to."""
        keep = jnp.where(expected > 0, jnp.float32(_MEMORY), 1)
        return dataclasses.replace(
            self,
            hits=keep * self.hits + hits,
            expected=keep * self.expected + expected + 1e-9,
            clock=self.clock + 1,
        )
