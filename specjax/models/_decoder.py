"""The decoder of Llama, Qwen2, Qwen3, Mistral and Gemma 3."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax._backends import cpu
from specjax._backends.dispatch import Implementation
from specjax._checkpoint.config import Config
from specjax._nn.kv_cache import RING_BLOCK, KvCache
from specjax._nn.layer import Layer, LayerConfig, run_layer
from specjax._nn.linear import Linear, embed, rms_norm
from specjax._protocols import Block, Output
from specjax._state.tree_budget import Cost
from specjax.models._paging import Pageable

# A round's time by rows, relative to one row, with each set of CPU kernels. Rows are nearly free
# until arithmetic takes longer than reading the weights.
_CPU_COSTS = {
    "amx": Cost((1, 8, 16, 20, 32, 64), (1.0, 1.13, 1.27, 1.55, 1.75, 3.4)),
    "avx512": Cost((1, 8, 12, 16, 24, 32, 64), (1.0, 1.11, 1.24, 1.46, 2.0, 2.6, 5.0)),
    "avx2": Cost((1, 4, 6, 8, 12, 32), (1.0, 1.05, 1.2, 1.5, 1.9, 5.2)),
    "portable": Cost((1, 2, 4, 8), (1.0, 1.5, 2.8, 5.2)),
}


class Decoder(Pageable):
    """A `Target`. Matmul inputs and the cache have the weights' dtype; all else is float32."""

    def __init__(
        self,
        config: Config,
        embedding: Linear,
        layers: list[Layer],
        norm: jax.Array,
        head: Linear | None,
        implementation: Implementation,
    ) -> None:
        self.config = config
        self.implementation = implementation
        self.embedding = nnx.data(embedding)
        self.layers = nnx.data(layers)
        self.norm = nnx.data(norm)
        self.head = nnx.data(head)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def max_block(self) -> int | None:
        return RING_BLOCK if self.config.windows else None

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        return self.config.eos_token_ids

    @property
    def dtype(self) -> np.dtype:
        return self.embedding.dtype

    @property
    def skips_padding(self) -> bool:
        return self.implementation == "ffi"

    @property
    def cost(self) -> Cost | None:
        if self.implementation != "ffi":
            return None
        kernels = cpu.instruction_set()
        # AMX multiplies only bfloat16.
        return _CPU_COSTS["avx512" if kernels == "amx" and self.dtype != jnp.bfloat16 else kernels]

    @property
    def _padding_cost(self) -> float:
        """A node that is skipped still has logits, and costs like reading a megabyte of weights."""
        weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))
        return 1e6 / max(weights, 5e8)

    @property
    def arithmetic(self) -> LayerConfig:
        config = self.config
        return LayerConfig(config.norm_eps, self.implementation, config.gelu, config.score_scale)

    def init_cache(self, batch: int, slots: int) -> Any:
        """A `KvCache` for the layers that see everything, and one for those with a window."""
        windows = self._windows
        return tuple(
            self._empty_kv(batch, slots, windows.count(window), window)
            for window in dict.fromkeys(windows)
        )

    def forward(self, cache: Any, block: Block) -> tuple[Output, Any]:
        x, valid = embed(self.embedding, block.tokens), block.valid
        if (scale := self.config.embedding_scale) is not None:
            x *= np.float32(self.dtype.type(scale))  # Gemma rounds it like a weight
        states, cache = self._run_layers(x, cache, block)
        x = states[-1]
        if block.scored is not None:
            x = jnp.take_along_axis(x, block.scored[..., None], 1, mode="clip")
            valid = jnp.take_along_axis(valid, block.scored, 1, mode="clip")
        head = self.embedding if self.head is None else self.head
        logits = self.arithmetic.project(x, head, valid, norm=self.norm, zero_rest=True)
        return Output(logits, self._features(states, block)), cache

    def commit(self, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
        return tuple(part.commit(block.start, path, count) for part in cache)

    @property
    def _windows(self) -> tuple[int | None, ...]:
        return self.config.windows or (None,) * self.config.layers

    @property
    def _kv_heads(self) -> int:
        """On a mesh, this device's share, which only the weights tell."""
        layer = next(layer for layer in self.layers if isinstance(layer, Layer))
        return (layer.qkv.outputs - layer.attention_out.inputs) // (2 * self.config.head_dim)

    def _empty_kv(self, batch: int, slots: int, layers: int, window: int | None = None) -> KvCache:
        return KvCache.empty(
            batch,
            slots,
            layers=layers,
            kv_heads=self._kv_heads,
            head_dim=self.config.head_dim,
            dtype=self.dtype,
            implementation=self.implementation,
            window=window,
            paging=self.paging,
        )

    def _run_layers(self, x: jax.Array, cache: Any, block: Block) -> tuple[list[jax.Array], Any]:
        """The embedding `x` and then each layer's output; and the cache."""
        parts = {part.window: part for part in cache}
        placements = {
            window: part.place(block, self.config.frequencies_for(window))
            for window, part in parts.items()
        }
        states, windows = [x], self._windows
        for i, (layer, window) in enumerate(zip(self.layers, windows, strict=True)):
            index = np.int32(windows[:i].count(window))
            x, parts[window] = run_layer(
                layer, index, x, parts[window], placements[window], self.arithmetic
            )
            states.append(x)
        return states, tuple(parts.values())

    def _features(self, states: list[jax.Array], block: Block) -> jax.Array | None:
        if not block.taps:
            return None
        last = len(states) - 1
        if not all(0 <= tap <= last for tap in block.taps):
            raise ValueError(f"taps must be from 0 to the model's {last} layers, got {block.taps}")
        states = [*states[:last], rms_norm(states[last], self.norm, self.config.norm_eps)]
        features = jnp.stack([states[tap] for tap in block.taps], 2)
        return jnp.where(block.valid[..., None, None], features, 0)
