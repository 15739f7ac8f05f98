"""What the trained heads share: a few layers with a cache of their own, and a tree's shape."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from specjax import _targets, ops
from specjax._backends.dispatch import Implementation
from specjax._checkpoint.config import Config
from specjax._drafting import DrafterCost, weight_bytes
from specjax._nn.kv_cache import KvCache
from specjax._nn.layer import Layer, LayerConfig, run_layers
from specjax._nn.linear import Linear, rms_norm
from specjax._protocols import Block, Context, Pass, Proposal, Setup
from specjax._util.records import record, static
from specjax.drafters._growth import grow_tree, parse_tree_shape

# For each layer a `KvCache`, or an object with its `place` and `attend`.
Caches = tuple[Any, ...]


@record
class Stack:
    """A head's layers, between an embedding and an output matrix that may be the target's.

    Attributes:
        state_norm: ends `run`, so that the next draft step reads the normed state. Or None.
        output_norm: comes before `output` only. Or None.
        token_ids: int32 [D], the target's id for each of `output`'s columns; None if they agree.
    """

    embedding: Linear
    layers: tuple[Layer, ...]
    output: Linear
    config: Config = static()
    implementation: Implementation = static()
    cache_dtype: Any = static()
    state_norm: jax.Array | None = None
    output_norm: jax.Array | None = None
    token_ids: jax.Array | None = None

    @property
    def layer_config(self) -> LayerConfig:
        return LayerConfig(self.config.norm_eps, self.implementation, self.config.gelu)

    def empty_caches(self, batch: int, slots: int) -> Caches:
        config = self.config
        return tuple(
            KvCache.empty(
                batch,
                slots,
                layers=1,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                dtype=self.cache_dtype,
                implementation=self.implementation,
                window=window,
            )
            for window in config.layer_windows
        )

    def run(
        self,
        x: jax.Array,
        caches: Caches,
        blocks: Block | Sequence[Block],
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, Caches]:
        """With one block for all layers or one for each. `residual` is the first layer's."""
        blocks = [blocks] * len(caches) if isinstance(blocks, Block) else blocks
        groups, ropes = range(len(caches)), self.config.layer_ropes
        states, caches = run_layers(
            self.layers, x, caches, blocks, groups, ropes, self.layer_config, residual
        )
        return self.normed(states[-1], self.state_norm), caches

    def normed(self, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        return rms_norm(x, scale, self.config.norm_eps)

    def logits(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return self.layer_config.project(
            x, self.output, live, norm=self.output_norm, zero_rest=True
        )


@record
class HeadState:
    """Its caches hold a slot for each of the target's, made from the target's own states."""

    caches: Caches
    implementation: Implementation = static()


@record
class Head:
    """A drafter that reads the target's hidden states.

    Attributes:
        taps: the hidden states that it reads, numbered as in `Block`.
        width: how many nodes are expanded at each depth, and how many children each is offered.
        depth: the most drafts on one path.
        nodes: the tree's size, the root included.
    """

    stack: Stack
    fuse: Linear  # projects the joined inputs to the hidden size
    hidden_norm: jax.Array
    taps: tuple[int, ...] = static()
    tap_size: int = static()
    width: int = static()
    depth: int = static()
    nodes: int = static()

    reads_prompt_logits = False
    _ignores_padding = True
    _separable_rows = True
    _skips_prefixes = True

    @property
    def _cost(self) -> DrafterCost:
        read = weight_bytes((self.stack.layers, self.stack.output))
        return DrafterCost(read, self.width, for_each_level=True)

    def with_tree(
        self, *, width: int | None = None, depth: int | None = None, nodes: int | None = None
    ) -> Self:
        """The same weights, drafting another tree.

        Args:
            width: how many nodes are expanded at each depth, and how many children each is offered.
            depth: the most drafts on one path.
            nodes: the tree's size, the root included. By default `1 + width * depth`.
        """
        width, depth, nodes = parse_tree_shape(
            self.width if width is None else width, self.depth if depth is None else depth, nodes
        )
        return dataclasses.replace(self, width=width, depth=depth, nodes=nodes)

    def reset(self, state: HeadState, rows: jax.Array) -> HeadState:
        # A new request's first pass starts at slot 0 and writes its anchor, so nothing is cleared.
        return state

    def _empty_caches(self, setup: Setup, spare: int) -> Caches:
        """With `spare` slots past the text, for drafts."""
        check_target_size("vocabulary", self.stack.config.vocab_size, setup.vocab_size)
        return self.stack.empty_caches(setup.batch, setup.capacity + max(setup.max_block, spare))

    def _gather_committed(self, seen: Pass) -> tuple[Block, jax.Array]:
        """The committed nodes as a chain of the tokens that followed them, and their features."""
        check_target_size("hidden size", self.tap_size, seen.output.features.shape[-1])
        path = seen.path.clip(0)[..., None, None]
        features = jnp.take_along_axis(seen.output.features, path, 1, mode="clip")
        block = _targets.chain(seen.tokens, seen.block.start, seen.count)
        return block, features.astype(jnp.float32)

    def _grow(
        self,
        state: HeadState,
        context: Context,
        logits: jax.Array,
        deepen: Callable[[Any, ops.Beam, jax.Array], tuple[Any, jax.Array]],
        carry: Any,
    ) -> tuple[Any, Proposal]:
        return grow_tree(
            self,
            context,
            logits,
            deepen,
            carry,
            vocab_size=self.stack.config.vocab_size,
            token_ids=self.stack.token_ids,
            implementation=state.implementation,
        )


def check_target_size(what: str, expected: int, found: int) -> None:
    if expected != found:
        raise ValueError(
            f"the head was made for a target whose {what} is {expected}, but this target's is"
            f" {found}"
        )
