"""A target from tunix's Qwen3 and Llama 3 modules, which it does not import."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from specjax import ops
from specjax._protocols import Block, Output, Target
from specjax._util.records import record
from specjax.models._adapters.wrapped import Wrapped

Cache = dict[str, dict[str, jax.Array]]  # by layer, "k" and "v": [B, slots, kv_heads, D]

_KNOWN = {"tunix.models.qwen3.model.Qwen3", "tunix.models.llama3.model.Llama3"}


def from_tunix(
    module: nnx.Module, *, max_context: int | None = None, eos_token_ids: int | Iterable[int] = ()
) -> Target:
    """A target from tunix's `Qwen3` or `Llama3`, which takes ragged batches and trees.

    The target holds the module itself, and so follows an update in place. `max_context` and
    `eos_token_ids` are as in `from_function`.
    """
    names = [f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__]
    if _KNOWN.isdisjoint(names):
        raise TypeError(f"module must be tunix's Qwen3 or Llama3, got {names[0]}")
    return TunixModel.of(_call, module, max_context, eos_token_ids)


def _call(module: Any, *inputs: Any) -> tuple[jax.Array, Cache]:
    module = nnx.clone(module)
    for _, part in nnx.iter_graph(module):
        # tunix's flash attention kernel ignores the mask.
        if getattr(getattr(part, "config", None), "use_flash_attention", False):
            part.config = dataclasses.replace(part.config, use_flash_attention=False)
    return module(*inputs)


@record
class TunixModel(Wrapped):
    """tunix writes every request's block at one offset, row 0's.

    So each block goes to the last T slots, which no request has reached. Only those slots are kept
    of the cache that tunix returns, or XLA would copy it twice more, and `commit` writes the
    accepted ones where they belong.
    """

    @property
    def vocab_size(self) -> int:
        return self.weights.config.vocab_size

    @property
    def _separable_rows(self) -> bool:
        # tunix shards the batch over its mesh, which a batch of one would not divide.
        return jax.device_count() == 1

    def init_cache(self, batch: int, slots: int) -> Cache:
        config = self.weights.config
        dtype = getattr(config, "dtype", self.weights.embedder.input_embedding.dtype)
        shape = batch, slots, config.num_kv_heads, config.head_dim
        return {
            f"layer_{i}": {name: jnp.zeros(shape, dtype) for name in "kv"}
            for i in range(config.num_layers)
        }

    def forward(self, cache: Cache, block: Block) -> tuple[Output, tuple[Cache, Cache]]:
        batch, nodes = block.tokens.shape
        offset = cache["layer_0"]["k"].shape[1] - nodes
        committed = jnp.arange(offset)[None, None] < block.start[:, None, None]
        mask = jnp.concatenate(
            [jnp.broadcast_to(committed, (batch, nodes, offset)), block.visible], -1
        )
        cursor = {"end_index": jnp.full(batch, offset)}
        tunix_cache = {name: layer | cursor for name, layer in cache.items()}
        logits, written = self.apply(self.weights, block.tokens, block.positions, tunix_cache, mask)
        kv = {name: {x: layer[x][:, offset:] for x in "kv"} for name, layer in written.items()}
        return Output(logits), (cache, kv)

    def commit(
        self, cache: tuple[Cache, Cache], block: Block, path: jax.Array, count: jax.Array
    ) -> Cache:
        def accepted(kv: jax.Array) -> jax.Array:
            kv = jnp.take_along_axis(kv, path[..., None, None], 1, mode="clip")
            # A NaN ends its request. Clear it, or it would reach the row's next request.
            return jnp.nan_to_num(kv, posinf=0, neginf=0)

        return ops.write_kv(cache[0], jax.tree.map(accepted, cache[1]), block.start)
