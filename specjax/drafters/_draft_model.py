"""A smaller model as the drafter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _targets, ops
from specjax._backends.dispatch import Implementation
from specjax._capabilities import TargetCapabilities
from specjax._drafting import DrafterCost, weight_bytes
from specjax._protocols import Block, Context, Pass, Proposal, Setup, Target
from specjax._util.control_flow import order_after
from specjax._util.indexing import within
from specjax._util.records import record, static
from specjax.drafters._growth import grow_tree, parse_tree_shape


@record
class _State:
    cache: Any  # holds the text but for the pending token, like the target's
    logits: jax.Array  # float32 [B, V'], after the pending token, for the ids that both models have
    vocab_size: int = static()  # the draft model's
    target_vocab_size: int = static()
    implementation: Implementation = static()


@jax.tree_util.register_pytree_node_class
class DraftModel:
    """Drafts the likeliest tree under another model, in `depth` passes of that model a round.

    Args:
        model: any `Target` whose ids mean what the target's do. Its vocabulary may be larger or
            smaller. Past its own context it drafts nothing.
        width: how many nodes are expanded at each depth, and how many children each is offered.
        depth: the most drafts on one path.
        nodes: the tree's size, the root included. By default `1 + width * depth`.
    """

    reads_prompt_logits = False
    _ignores_padding = True

    def __init__(
        self, model: Target, *, width: int = 1, depth: int = 4, nodes: int | None = None
    ) -> None:
        _targets.require_target("model", model)
        self.model = model
        self.width, self.depth, self.nodes = parse_tree_shape(width, depth, nodes)
        if width > 1 and TargetCapabilities(model).chains_only:
            raise ValueError(f"width must be 1 for a model that takes only chains, got {width}")
        if depth > 1 and self.nodes > (widest := _targets.limit(model, "max_block")):
            raise ValueError(
                f"nodes must be at most the model's max_block, {widest}, got {self.nodes}"
            )

    def tree_flatten(self) -> tuple[tuple[Target], tuple[int, int, int]]:
        return (self.model,), (self.width, self.depth, self.nodes)

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, int, int], children: tuple[Target]) -> "DraftModel":
        drafter = object.__new__(cls)
        (drafter.model,), (drafter.width, drafter.depth, drafter.nodes) = children, shape
        return drafter

    @property
    def _separable_rows(self) -> bool:
        # `observe` allocates a paged model's pages, for which it must see every request's.
        return TargetCapabilities(self.model)._separable_rows and not _targets.is_paged(self.model)

    @property
    def _skips_prefixes(self) -> bool:
        return _targets.has_kv_caches(self.model) and not _targets.is_paged(self.model)

    @property
    def _cost(self) -> DrafterCost:
        # A pass also runs the frontier's ancestors, or the tokens that were accepted.
        return DrafterCost(weight_bytes(self.model), self.width + 1, for_each_level=True)

    def init(self, setup: Setup) -> _State:
        vocab_size = _targets.vocab_size(self.model)
        held = min(setup.capacity, _targets.limit(self.model, "max_context"))
        cache = self.model.init_cache(setup.batch, held + max(setup.max_block + 1, self.nodes))
        logits = jnp.zeros((setup.batch, min(vocab_size, setup.vocab_size)), jnp.float32)
        return _State(cache, logits, vocab_size, setup.vocab_size, setup.implementation)

    def reset(self, state: _State, rows: jax.Array) -> _State:
        """The cache may stay: a row's next block starts at 0."""
        return dataclasses.replace(state, logits=jnp.where(rows[:, None], 0, state.logits))

    def observe(self, state: _State, seen: Pass) -> _State:
        """Commits what the target did, and runs the new pending token in the same pass."""
        last = _targets.limit(self.model, "max_context") - 1
        end = (seen.block.start + seen.count).clip(max=last)
        needed = seen.path.shape[1] + 1
        width = min(needed, _targets.limit(self.model, "max_block"))
        # A paged model that is refused drafts badly, which costs only time.
        cache, _ = _targets.reserve(
            self.model, state.cache, jnp.where(end > 0, end + self.nodes, 0)
        )

        def keep_logits(logits: jax.Array, chunk: _targets.Chunk) -> jax.Array:
            new = chunk.last_logits[:, 0, : logits.shape[1]].astype(jnp.float32)
            return jnp.where(chunk.count[:, None] > 0, new, logits)

        cache, logits = _targets.feed_text(
            self.model,
            cache,
            _in_vocabulary(state, seen.text),
            seen.block.start,
            jnp.where(seen.count > 0, end + 1, 0),
            width,
            keep_logits,
            state.logits,
            commit_end=end,
            chunks=-(-needed // width),
        )
        return dataclasses.replace(state, cache=cache, logits=logits)

    def propose(self, state: _State, context: Context) -> tuple[_State, Proposal]:
        positions = _targets.limit(self.model, "max_context")
        start = (context.lengths - 1).clip(0, positions - 1)

        def deepen(cache: Any, beam: ops.Beam, depth: jax.Array) -> tuple[Any, jax.Array]:
            block = _frontier_block(state, beam, start)
            logits, _, cache = _targets.forward_at(self.model, cache, block, beam.frontier)
            nothing = order_after(logits, block.parents[:, :1])
            cache = _targets.commit(self.model, cache, block, nothing, jnp.zeros_like(start))
            return cache, logits[..., : state.logits.shape[1]]

        cache, proposal = grow_tree(
            self,
            context,
            state.logits,
            deepen,
            state.cache,
            vocab_size=state.target_vocab_size,
            max_context=positions,
            implementation=state.implementation,
        )
        # The draft's probabilities rank its nodes well, but understate how often they are accepted.
        return dataclasses.replace(state, cache=cache), dataclasses.replace(proposal, chances=None)


def _in_vocabulary(state: _State, tokens: jax.Array) -> jax.Array:
    return jnp.where(within(tokens, state.vocab_size), tokens, 0)


def _frontier_block(state: _State, beam: ops.Beam, start: jax.Array) -> Block:
    """The frontier and its ancestors: a model that keeps nothing between levels must rerun them."""
    tree = ops.build_tree(beam.parents, implementation=state.implementation)
    in_frontier = (beam.frontier[..., None] == jnp.arange(tree.valid.shape[1])[None, None]).any(1)
    needed = (tree.visible & in_frontier[..., None]).any(1)
    tokens = _in_vocabulary(state, beam.tokens)
    return Block.from_tree(tokens, beam.parents, start, needed, implementation=state.implementation)
