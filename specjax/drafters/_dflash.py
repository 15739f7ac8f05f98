"""DFlash: a block of masks, which see one another and the target's states, filled in one pass."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._checkpoint.config import fields
from specjax._checkpoint.families.base import read_layer
from specjax._drafting import DrafterCost
from specjax._nn.attention import AttentionMetadata
from specjax._nn.kv_cache import KvCache
from specjax._nn.linear import embed
from specjax._nn.rope import Rope
from specjax._protocols import Block, Context, Pass, Proposal, Setup
from specjax._util.records import record, static
from specjax.drafters._head import Caches, Head, HeadState, Stack
from specjax.drafters._source import Source, parse_layer_ids


@record
class DFlash(Head):
    """Drafts a whole block's levels in one pass. Get one from `from_pretrained`.

    A level's probabilities do not depend on the drafts above it, so all nodes at one depth are
    offered the same children.

    Attributes:
        block_size: the root and the masks of one pass. Each mask drafts a level.
    """

    _: dataclasses.KW_ONLY
    block_size: int = static()
    mask_token: int = static()
    causal: tuple[bool, ...] = static()  # for each layer: whether a mask sees only earlier ones
    embedding_scale: float = static()
    logit_scale: float = static()
    logit_cap: float | None = static()
    root_drafts: bool = static()  # whether each node predicts the next token, and not its own
    windows_from_root: bool = static()  # whether every mask sees the text that the root sees

    @property
    def _cost(self) -> DrafterCost:
        return super()._cost._replace(nodes=self.block_size, for_each_level=False)

    def with_tree(
        self, *, width: int | None = None, depth: int | None = None, nodes: int | None = None
    ) -> "DFlash":
        head = super().with_tree(width=width, depth=depth, nodes=nodes)
        if head.depth >= self.block_size + self.root_drafts:
            bound = "at most" if self.root_drafts else "below"
            raise ValueError(
                f"depth must be {bound} the head's block size, {self.block_size}, got {head.depth}"
            )
        return head

    def init(self, setup: Setup) -> HeadState:
        return HeadState(self._empty_caches(setup, self.block_size), setup.implementation)

    def observe(self, state: HeadState, seen: Pass) -> HeadState:
        block, features = self._gather_committed(seen)
        return dataclasses.replace(state, caches=self._write_context(features, state.caches, block))

    def propose(self, state: HeadState, context: Context) -> tuple[HeadState, Proposal]:
        start = (context.lengths - 1).clip(0)
        tokens = jnp.full((len(start), self.block_size), self.mask_token, jnp.int32)
        tokens = tokens.at[:, :1].set(context.last(1))
        block = _targets.chain(tokens, start, jnp.where(context.wanted, self.block_size, 0))
        states, caches = self._run_masks(state.caches, block)
        drafts = slice(self.depth) if self.root_drafts else slice(1, 1 + self.depth)
        logits = self._logits(states[:, drafts], block.valid[:, drafts])

        def deepen(carry: None, _: Any, depth: jax.Array) -> tuple[None, jax.Array]:
            return carry, jax.lax.dynamic_slice_in_dim(logits, depth, 1, 1)

        _, proposal = self._grow(state, context, logits[:, 0], deepen, None)
        return dataclasses.replace(state, caches=caches), proposal

    def _write_context(self, features: jax.Array, caches: Caches, block: Block) -> Caches:
        """Writes each layer's keys and values for the target's `features` [B, T, taps, H]."""
        stack, config, live = self.stack, self.stack.config, block.valid
        fused = stack.layer_config.project(features, self.fuse, live)
        after = []
        for layer, cache in zip(stack.layers, caches, strict=True):
            qkv = stack.layer_config.project(fused, layer.mixer.qkv, live, norm=self.hidden_norm)
            # Nothing reads what these nodes attend to, so all but the fewest queries are cut.
            qkv = qkv.reshape(*live.shape, -1, config.head_dim)[:, :, -3 * config.kv_heads :]
            metadata = cache.place(block, config.rope)
            cache, _ = cache.attend(
                np.int32(0), qkv, metadata, key_norm=layer.mixer.key_norm, epsilon=config.norm_eps
            )
            after.append(cache)
        return tuple(after)

    def _run_masks(self, caches: Caches, block: Block) -> tuple[jax.Array, Caches]:
        """Runs chains of a root and masks. Their nodes are the last columns of `block.visible`."""
        nodes = block.valid.shape[1]
        chains = block.visible[..., -nodes:]
        both_ways = block.visible.at[..., -nodes:].set(chains | chains.mT)
        blocks = [
            block if causal else dataclasses.replace(block, visible=both_ways)
            for causal in self.causal
        ]
        x = embed(self.stack.embedding, block.tokens) * self.embedding_scale
        if not self.windows_from_root:
            return self.stack.run(x, caches, blocks)
        states, wrapped = self.stack.run(x, tuple(map(_WindowFromRoot, caches)), blocks)
        return states, tuple(each.cache for each in wrapped)

    def _logits(self, states: jax.Array, live: jax.Array) -> jax.Array:
        logits, cap = self.stack.logits(states, live) * self.logit_scale, self.logit_cap
        return logits if cap is None else jnp.tanh(logits / cap) * cap


@record
class _WindowFromRoot:
    """A cache whose window holds so many slots before the root, and then the whole block."""

    cache: KvCache

    @property
    def head_dim(self) -> int:
        return self.cache.head_dim

    def place(self, block: Block, rope: Rope) -> AttentionMetadata:
        metadata = self.cache.place(block, rope)
        if metadata.first is None:
            return metadata
        first = jnp.broadcast_to(metadata.first[:, :1], metadata.first.shape)
        return metadata._replace(first=first, visible=block.visible)

    def attend(self, *arguments: Any, **steps: Any) -> tuple["_WindowFromRoot", jax.Array]:
        cache, attended = self.cache.attend(*arguments, **steps)
        return _WindowFromRoot(cache), attended


def read_dflash(source: Source) -> DFlash:
    reader, speculators = source.reader, "speculators_model_type" in source.saved
    saved = _flatten_speculators(source.saved) if speculators else source.saved
    config = source.config(saved | {"is_causal": None, "final_logit_softcapping": None}, "qwen3")
    options = {"input_embedding_scale": 1, "output_multiplier": 1}
    options |= saved | fields.section(saved, "dflash_config")
    hidden = config.hidden_size
    if speculators:
        source.check_sizes(hidden_size=hidden, vocab_size=config.vocab_size)
        taps = source.taps(parse_layer_ids(saved, "aux_hidden_state_layer_ids", 0))
    else:
        layers = fields.size(saved, "num_target_layers", default=source.target.layers)
        source.check_sizes(hidden_size=hidden, vocab_size=config.vocab_size, layers=layers)
        stated = parse_layer_ids(options, "target_layer_ids", 1)
        taps = source.taps(stated or _default_taps(layers, config.layers))

    block_size = fields.size(options, "block_size", default=16, least=2)
    mask_token = fields.size(options, "mask_token_id", least=0)
    if mask_token >= config.vocab_size:
        raise ValueError(
            f"mask_token_id must be below the vocabulary's {config.vocab_size}, got {mask_token}"
        )
    if saved.get("is_causal") is None:
        kinds = saved.get("layer_types") or ["full_attention"] * config.layers
        causal = tuple(kind == "sliding_attention" for kind in kinds)
    else:
        causal = (fields.flag(saved, "is_causal"),) * config.layers
    capped = options.get("final_logit_softcapping")
    columns = fields.size(saved, "draft_vocab_size", default=config.vocab_size)
    root_drafts = fields.flag(options, "sample_from_anchor")
    stack = Stack(
        embedding=source.matrix("embed_tokens", config, config.vocab_size, source.target.embedding),
        layers=tuple(read_layer(reader, config, f"layers.{i}.") for i in range(config.layers)),
        output_norm=reader.scale("norm", hidden),
        output=source.matrix("lm_head", config, columns, source.target.output),
        token_ids=source.token_ids(columns, config.vocab_size),
        config=config,
        implementation=reader.implementation,
        cache_dtype=reader.dtype,
    )
    return DFlash(
        stack=stack,
        taps=taps,
        tap_size=hidden,
        width=1,
        depth=block_size - 1 + root_drafts,
        nodes=block_size + root_drafts,
        fuse=reader.matrix("", ["fc"], len(taps) * hidden, hidden),
        hidden_norm=reader.scale("hidden_norm", hidden),
        block_size=block_size,
        mask_token=mask_token,
        causal=causal,
        embedding_scale=fields.number(options, "input_embedding_scale"),
        logit_scale=fields.number(options, "output_multiplier"),
        logit_cap=fields.number(options, "final_logit_softcapping") if capped else None,
        root_drafts=root_drafts,
        windows_from_root=speculators,
    )


def _flatten_speculators(saved: dict[str, Any]) -> dict[str, Any]:
    """The same head in the keys of a flat config."""
    flat = {"block_size": 8} | fields.section(saved, "transformer_layer_config") | saved
    flat["is_causal"] = False if fields.flag(saved, "sliding_window_non_causal") else None
    if flat.get("sliding_window") is not None:  # speculators does not count the root
        flat["sliding_window"] = fields.size(flat, "sliding_window") + 1
    return flat


def _default_taps(target_layers: int, layers: int) -> tuple[int, ...]:
    """One for each of the head's layers, spread evenly over the target's inner ones."""
    if layers == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) + 1 for i in range(layers))
