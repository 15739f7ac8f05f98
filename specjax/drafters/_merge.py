"""Several drafters' trees as one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _drafting, ops
from specjax._capabilities import DrafterCapabilities, memory_of
from specjax._drafting import DrafterCost, reset
from specjax._protocols import Context, Drafter, Pass, Proposal, Setup
from specjax._util.checks import MAX_NODES, static_int
from specjax._util.indexing import first_true, take, within
from specjax._util.records import record

_DEFAULT_ACCEPTANCE_RATE = 0.7  # per level, for a drafter that gives no `chances`


@record
class _State:
    parts: tuple[Any, ...]
    setup: Setup  # with no memory

    @property
    def memory(self) -> tuple[Any, ...] | None:
        memories = tuple(memory_of(part) for part in self.parts)
        return memories if any(memory is not None for memory in memories) else None


@jax.tree_util.register_pytree_node_class
class Merge:
    """Joins drafters' trees, with shared prefixes merged, and keeps the likeliest nodes.

    A node that several propose has the highest of their chances.

    Args:
        drafters: any drafters.
        nodes: the tree's size, the root included. By default there is room for every draft.
    """

    def __init__(self, *drafters: Drafter, nodes: int | None = None) -> None:
        if not drafters:
            raise ValueError("Merge needs at least one drafter")
        total = 1 + sum(_drafting.tree_shape(drafter)[0] - 1 for drafter in drafters)
        static_int("the drafters' nodes together", total, 1, MAX_NODES)
        self.drafters = drafters
        self.nodes = total if nodes is None else static_int("nodes", nodes, 1, total)

    def tree_flatten(self) -> tuple[tuple[Drafter, ...], int]:
        return self.drafters, self.nodes

    @classmethod
    def tree_unflatten(cls, nodes: int, drafters: tuple[Drafter, ...]) -> "Merge":
        merge = object.__new__(cls)
        merge.drafters, merge.nodes = tuple(drafters), nodes
        return merge

    @property
    def depth(self) -> int:
        return max(_drafting.tree_shape(drafter)[1] for drafter in self.drafters)

    @property
    def reads_prompt_logits(self) -> bool:
        return any(DrafterCapabilities(drafter).reads_prompt_logits for drafter in self.drafters)

    @property
    def _can_spare_prompt_logits(self) -> bool:
        parts = map(DrafterCapabilities, self.drafters)
        return all(part._can_spare_prompt_logits for part in parts if part.reads_prompt_logits)

    @property
    def _ignores_padding(self) -> bool:
        return all(map(_drafting.ignores_padding, self.drafters))

    @property
    def _cost(self) -> DrafterCost | None:
        costs = [DrafterCapabilities(drafter)._cost for drafter in self.drafters]
        if not any(costs):
            return None
        sizes, nodes, for_each_level, droppable = zip(*filter(None, costs), strict=True)
        return DrafterCost(
            sum(sizes), max(nodes), any(for_each_level), all(costs) and all(droppable)
        )

    @property
    def _separable_rows(self) -> bool:
        return all(DrafterCapabilities(drafter)._separable_rows for drafter in self.drafters)

    @property
    def _skips_prefixes(self) -> bool:
        return all(map(_drafting.can_skip_prefixes, self.drafters))

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(sorted({tap for d in self.drafters for tap in _drafting.taps_of(d)}))

    def init(self, setup: Setup) -> _State:
        memories = (None,) * len(self.drafters) if setup.memory is None else setup.memory
        if not isinstance(memories, tuple) or len(memories) != len(self.drafters):
            raise TypeError("memory must be the result.memory of a Merge of the same drafters")
        parts = tuple(
            drafter.init(dataclasses.replace(setup, memory=memory))
            for drafter, memory in zip(self.drafters, memories, strict=True)
        )
        return _State(parts, dataclasses.replace(setup, memory=None))

    def reset(self, state: _State, rows: jax.Array) -> _State:
        pairs = zip(self.drafters, state.parts, strict=True)
        return _State(tuple(reset(d, part, rows, state.setup) for d, part in pairs), state.setup)

    def observe(self, state: _State, seen: Pass) -> _State:
        pairs = zip(self.drafters, state.parts, strict=True)
        parts = tuple(d.observe(part, _select_taps(seen, d)) for d, part in pairs)
        return dataclasses.replace(state, parts=parts)

    def _observe_text(self, state: _State, seen: Pass) -> _State:
        observers = (DrafterCapabilities(drafter)._observe_text for drafter in self.drafters)
        pairs = zip(observers, state.parts, strict=True)
        parts = tuple(part if observe is None else observe(part, seen) for observe, part in pairs)
        return dataclasses.replace(state, parts=parts)

    def propose(self, state: _State, context: Context) -> tuple[_State, Proposal]:
        if context.wants_probs:  # a merged tree is no sample of any one distribution
            context = dataclasses.replace(context, noise=None, wants_probs=False)
        root = jnp.zeros((len(context.text), 1), jnp.int32)
        pieces: list[tuple[jax.Array, ...]] = [(root, root - 1, root == 0, root + jnp.float32(1))]
        parts, size = [], 1
        for drafter, part in zip(self.drafters, state.parts, strict=True):
            part, proposal = drafter.propose(part, context)
            proposal = _drafting.check_proposal(
                proposal, len(root), state.setup.vocab_size, drafter.nodes
            )
            parts.append(part)
            pieces.append(_renumber_drafts(proposal, size - 1, state))
            size += drafter.nodes - 1
        tokens, parents, valid, chances = (jnp.concatenate(x, 1) for x in zip(*pieces, strict=True))
        tree = ops.build_tree(parents, valid, implementation=state.setup.implementation)
        return dataclasses.replace(state, parts=tuple(parts)), _merge_and_prune(
            tokens, tree, chances, self.nodes
        )


def _select_taps(seen: Pass, drafter: Drafter) -> Pass:
    block = _drafting.request_taps(seen.block, drafter)
    if not block.taps:
        return seen
    features = [seen.output.features[:, :, seen.block.taps.index(tap)] for tap in block.taps]
    output = dataclasses.replace(seen.output, features=jnp.stack(features, 2))
    return dataclasses.replace(seen, block=block, output=output)


def _renumber_drafts(proposal: Proposal, offset: int, state: _State) -> tuple[jax.Array, ...]:
    """The tokens, parents, validity and chances of all but the root, renumbered by `offset`."""
    valid = (proposal.valid & within(proposal.tokens, state.setup.vocab_size)).at[:, 0].set(True)
    tree = ops.build_tree(proposal.parents, valid, implementation=state.setup.implementation)
    chances = _drafting.chances_or_shares(proposal.chances, tree.depths, tree.valid)
    if proposal.chances is None:
        chances *= _DEFAULT_ACCEPTANCE_RATE ** tree.depths.astype(jnp.float32)
    parents = jnp.where(tree.parents > 0, tree.parents + offset, tree.parents)
    return tuple(field[:, 1:] for field in (proposal.tokens, parents, tree.valid, chances))


def _merge_and_prune(tokens: jax.Array, tree: ops.Tree, chances: jax.Array, nodes: int) -> Proposal:
    node = jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32), tokens.shape)

    # Map each node to the first one whose path from the root has the same tokens. Each iteration
    # doubles the length of path that is compared.
    original, above = tokens, tree.parents
    for _ in range(tokens.shape[1].bit_length()):
        further = take(original, above)
        duplicates = (original[:, None] == original[..., None]) & (
            further[:, None] == further[..., None]
        )
        original = jnp.where(tree.valid, first_true(duplicates & tree.valid[:, None]), node)
        above = take(above, above)
    # No node may outrank an ancestor, whatever its drafter claims.
    chances = jnp.where(tree.visible, chances[:, None], 1).min(-1)
    copies = (original[:, None] == node[..., None]) & tree.valid[:, None]
    chances, kept = jax.lax.top_k(jnp.where(copies, chances[:, None], -1).max(-1), nodes)
    parents = first_true(take(take(original, tree.parents), kept)[..., None] == kept[:, None])
    return Proposal(take(tokens, kept), parents, chances >= 0, chances.clip(0))
