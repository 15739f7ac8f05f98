"""The policy for the trees' sizes: the most expected tokens for the time of a round."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._capabilities import DrafterCapabilities, TargetCapabilities
from specjax._drafting import DrafterCost, chances_or_shares, tree_shape, weight_bytes
from specjax._protocols import Block, Drafter, Target
from specjax._state.acceptance_rate import AcceptanceRate
from specjax._state.cost import COSTED_CONTEXT, SMALLEST_COSTED_MODEL, pass_cost, tabulate
from specjax._state.pass_shapes import PassShape, narrowed
from specjax._util.devices import on_cpu
from specjax._util.records import record, static

_MIN_CALIBRATION = 0.05  # below this the drafter is asked only in probing rounds
_PROBE_EVERY = 8
_FEW_NODES = 8  # over which the cost of one more node is averaged
_END_UNCERTAINTY = 8  # tokens; requests whose ends are so close may finish in either order


class _Drafting(NamedTuple):
    """What a draft model or head costs, beside the target."""

    share: float  # of the time that the target takes for as many nodes
    nodes: int  # in each pass, for each request
    passes: tuple[int, ...]  # for a tree of depth 1, 2 and so on
    droppable: bool


class _ContextCost(NamedTuple):
    """What attention over long contexts adds to a pass, in the units of `TreeBudget.costs`."""

    per_slot: jax.Array  # float32 [2]: for a request, and for each of its nodes
    now: jax.Array  # float32 [2], at the present lengths: for the batch, and for each node


@record
class TreeBudget:
    """Chooses which drafts a round makes and runs, from their costs and their acceptance rates."""

    costs: jax.Array  # float32, by node count
    dense_costs: jax.Array | None  # for the drafter's passes, if the target has experts
    context: _ContextCost | None  # None unless the target states it
    acceptance: AcceptanceRate
    dropped: jax.Array  # bool [B]: the draft model or head cannot pay here, and no longer runs
    step: jax.Array  # int32 []: rounds so far
    shapes: tuple[PassShape, ...] = static()  # from `compiled_shapes`
    drafting: _Drafting | None = static()  # None for a drafter that is cheap, or states no cost
    refilled: bool = static(False)  # as in continuous batching, where every row is reused

    @classmethod
    def start(
        cls,
        target: Target,
        drafter: Drafter | None,
        costs: jax.Array,
        batch: int,
        nodes: int,
        shapes: tuple[PassShape, ...],
    ) -> "TreeBudget":
        acceptance, dropped = AcceptanceRate.start(batch, nodes), jnp.zeros(batch, bool)
        context, drafting = None, _drafting(target, drafter)
        if (per_slot := TargetCapabilities(target)._context_cost) is not None:
            context = _ContextCost(jnp.array(per_slot, jnp.float32), jnp.zeros(2, jnp.float32))
        if (dense := TargetCapabilities(target)._dense_cost) is not None:
            dense = jnp.asarray(tabulate(dense))
        return cls(costs, dense, context, acceptance, dropped, jnp.int32(0), shapes, drafting)

    def at_lengths(self, lengths: jax.Array, running: jax.Array) -> "TreeBudget":
        """Each node is charged for the mean context of the running requests."""
        if self.context is None:
            return self
        slots = jnp.where(running, (lengths - COSTED_CONTEXT).clip(0), 0).sum(dtype=jnp.float32)
        mean = slots / running.sum(dtype=jnp.float32).clip(1)
        context = self.context._replace(now=self.context.per_slot * jnp.stack([slots, mean]))
        return dataclasses.replace(self, context=context)

    def reset(self, rows: jax.Array) -> "TreeBudget":
        """For new requests in `rows`, bool [B]."""
        acceptance = self.acceptance.reset(rows)
        return dataclasses.replace(self, acceptance=acceptance, dropped=self.dropped & ~rows)

    @property
    def runs_drafts(self) -> bool:
        """False for a batch so large that no pass with drafts was worth compiling."""
        return self.shapes[-1].width > 1

    @property
    def may_drop(self) -> bool:
        """Whether the drafter may stop running. On an accelerator that would save nothing."""
        return self.drafting is not None and self.drafting.droppable and on_cpu()

    @property
    def wants_drafts(self) -> jax.Array:
        """bool [B]. Where the drafter has long been wrong, it is asked only in a probe."""
        probing = self.step % _PROBE_EVERY == 0
        return ~self.dropped & (probing | (self.acceptance.calibration >= _MIN_CALIBRATION))

    def token_values(self, running: jax.Array, tokens_left: jax.Array) -> jax.Array:
        """float32 [B], with a mean of 1: what a token of each request is worth.

        A fixed batch runs until its last request ends. That one's tokens save whole rounds, and the
        others' only the cost of one more root. An EOS can end any request early, so the values
        go only half of that way from equal.
        """
        if self.refilled or len(running) == 1:
            return jnp.ones(running.shape, jnp.float32)
        roots = running.sum(dtype=jnp.int32).clip(1)
        plain = pass_cost(self.costs, roots)
        per_root = (plain - self.costs[1]) / (roots - 1).clip(1)
        is_last = jax.nn.softmax(jnp.where(running, tokens_left / _END_UNCERTAINTY, -1e9))
        saved = per_root + is_last * (plain - roots * per_root).clip(0)
        return (1 + saved * roots / plain) / 2

    def min_chance(self, running: jax.Array, values: jax.Array) -> jax.Array:
        """float32 [B]: about the least chance, as the drafter states it, that pays for a node."""
        roots = running.sum(dtype=jnp.int32).clip(1)
        plain = self._pass_cost(roots)
        per_node = (self._pass_cost(roots + _FEW_NODES) - plain) / _FEW_NODES
        return per_node * roots / plain / (values * self.acceptance.calibration).clip(1e-3)

    def max_depth(self, running: jax.Array) -> jax.Array | None:
        """int32 []: how many levels of a draft model or head give the most tokens for the time."""
        if self.drafting is None or not on_cpu():  # a GPU grows every level in every round
            return None
        rates = jnp.where(running & self.wants_drafts, self.acceptance.recent, 0)
        tokens = running.sum() + self._accepted_by_depth(rates).sum(0)
        return jnp.argmax(tokens / self._cost_by_depth(running)).astype(jnp.int32) + 1

    def drop_unprofitable(self, running: jax.Array) -> "TreeBudget":
        """Ends drafting where even an optimistic estimate is slower than plain decoding.

        It ends for good, since a draft model or head must see every token to go on.
        """
        if not self.may_drop:
            return self
        tokens = 1 + self._accepted_by_depth(self.acceptance.optimistic)
        plain = self._pass_cost(running.sum(dtype=jnp.int32))
        pays = (tokens * plain > self._cost_by_depth(running)[None]).any(1)
        return dataclasses.replace(self, dropped=self.dropped | (running & ~pays))

    def choose_sizes(
        self, target: Target, block: Block, chances: jax.Array | None, values: jax.Array
    ) -> tuple["TreeBudget", jax.Array]:
        """Notes the depth-1 drafts, and returns how many leading nodes each request should run."""
        depths, valid = block.depths, block.valid
        # For a drafter that states no chances, the calibration is the chance of each step down.
        steps = depths.astype(jnp.float32) if chances is None else 1
        discount = self.acceptance.calibration[:, None] ** steps
        chances = chances_or_shares(chances, depths, valid)
        gains = jnp.where(valid, values[:, None] * jnp.where(depths == 0, 1, chances * discount), 0)
        budget = dataclasses.replace(self, acceptance=self.acceptance.note_drafts(block, chances))

        overhead = self._drafting_cost(valid[:, 0], depths.max())
        if TargetCapabilities(target).skips_padding:
            return budget, self._best_sizes(gains, valid, overhead)
        packs = TargetCapabilities(target)._packs_nodes
        return budget, self._best_compiled_sizes(gains, valid, overhead, packs)

    def calibrate(self, emitted: jax.Array, running: jax.Array) -> "TreeBudget":
        """Learns from the first token [B] that each request emitted, or -1."""
        budget = dataclasses.replace(
            self, acceptance=self.acceptance.update(emitted), step=self.step + 1
        )
        return budget.drop_unprofitable(running)

    def _pass_cost(self, nodes: jax.Array) -> jax.Array:
        """Of the target's passes of so many `nodes` in all."""
        cost = pass_cost(self.costs, nodes)
        if self.context is None:
            return cost
        return cost + self.context.now[0] + self.context.now[1] * nodes.astype(jnp.float32)

    def _best_sizes(self, gains: jax.Array, valid: jax.Array, overhead: jax.Array) -> jax.Array:
        """The sizes, for a target whose pass costs what its valid nodes cost."""
        order = _by_gain(gains, valid)
        totals = valid.T.ravel()[order].cumsum(dtype=jnp.int32)
        rates = gains.T.ravel()[order].cumsum() / (self._pass_cost(totals) + overhead)
        best = jnp.argmax(jnp.where(totals >= valid[:, 0].sum(), rates, 0))
        return _sizes(order, jnp.arange(order.size) <= best, len(valid))

    def _best_compiled_sizes(
        self, gains: jax.Array, valid: jax.Array, overhead: jax.Array, packs: bool
    ) -> jax.Array:
        """The sizes that fill the best of the compiled shapes."""
        batch, nodes = valid.shape
        widths, means = np.array(narrowed(self.shapes, nodes), np.int32).T
        costs = self._pass_cost(jnp.asarray(batch * means)) + overhead
        if not packs:
            return jnp.asarray(widths)[jnp.argmax(gains.sum(0).cumsum()[widths - 1] / costs)]
        order = _by_gain(gains, valid)
        fits = valid.T.ravel()[order][None] & ((order // batch)[None] < widths[:, None])
        fits &= fits.cumsum(1, dtype=jnp.int32) <= batch * means[:, None]
        best = jnp.argmax(jnp.where(fits, gains.T.ravel()[order][None], 0).sum(1) / costs)
        return _sizes(order, fits[best], batch)

    def _accepted_by_depth(self, rates: jax.Array) -> jax.Array:
        """float32 [B, D]: the drafts that a chain of each depth is expected to have accepted."""
        assert self.drafting is not None
        depths = np.arange(1, len(self.drafting.passes) + 1, dtype=np.float32)
        return (rates[:, None] ** depths[None]).cumsum(1)

    def _cost_by_depth(self, running: jax.Array) -> jax.Array:
        """float32 [D]: of a round in which each request that is drafted for runs such a chain."""
        assert self.drafting is not None
        depths = jnp.arange(1, len(self.drafting.passes) + 1, dtype=jnp.int32)
        nodes = (
            running.sum(dtype=jnp.int32) + (running & ~self.dropped).sum(dtype=jnp.int32) * depths
        )
        return self._pass_cost(nodes) + self._drafting_cost(running, depths)

    def _drafting_cost(self, running: jax.Array, depth: jax.Array) -> jax.Array:
        if self.drafting is None:
            return jnp.float32(0)
        share, nodes, passes, _ = self.drafting
        drafted = (running & ~self.dropped).sum(dtype=jnp.int32)
        count = jnp.array(passes, jnp.float32)[(depth - 1).clip(0, len(passes) - 1)]
        costs = self.costs if self.dense_costs is None else self.dense_costs
        return share * count * pass_cost(costs, drafted * nodes) * (drafted > 0)


def _drafting(target: Target, drafter: Drafter | None) -> _Drafting | None:
    cost: DrafterCost | None = DrafterCapabilities(drafter)._cost
    if drafter is None or cost is None or weight_bytes(target) < SMALLEST_COSTED_MODEL:
        return None
    depths = range(1, max(1, tree_shape(drafter)[1]) + 1)
    passes = tuple(depth if cost.for_each_level else 1 for depth in depths)
    return _Drafting(cost.weight_bytes / weight_bytes(target), cost.nodes, passes, cost.droppable)


def _by_gain(gains: jax.Array, valid: jax.Array) -> jax.Array:
    """The batch's nodes, as indices into `gains.T.ravel()`: roots first, then the likeliest.

    A request runs a prefix of its tree, so no node outranks one before it.
    """
    if len(gains) == 1:
        return jnp.arange(gains.size, dtype=jnp.int32)
    # Not `cummin`, nor a scatter below: each would take a GPU several launches.
    own = jnp.where(valid & (np.arange(valid.shape[1]) > 0)[None], gains, jnp.inf)
    rank = jnp.where(jnp.tri(valid.shape[1], dtype=bool)[..., None], own.T[None], jnp.inf).min(1)
    return jnp.argsort(-rank.ravel(), stable=True, dtype=jnp.int32)


def _sizes(order: jax.Array, chosen: jax.Array, batch: int) -> jax.Array:
    """int32 [B]: the prefix of each tree that holds its nodes among `order[chosen]`."""
    own = chosen[None] & ((order % batch)[None] == jnp.arange(batch)[:, None])
    return jnp.where(own, order[None] // batch + 1, 1).max(1)
