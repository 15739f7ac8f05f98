"""The decoder of Llama, Qwen2 and Qwen3."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax import ops
from specjax._pace import Cost
from specjax._protocols import Block, Output
from specjax._record import record
from specjax.models._config import Config
from specjax.ops import _cpu
from specjax.ops._attention import SLOT_AXIS, Placement, attention
from specjax.ops._dispatch import Implementation
from specjax.ops._linear import Weights, embed, linear

# A round's time by rows, relative to one row, with each set of CPU kernels. Rows are nearly free
# until arithmetic takes longer than reading the weights.
_CPU_COSTS = {
    "avx512": Cost((1, 8, 12, 16, 24, 32, 64), (1.0, 1.11, 1.24, 1.46, 2.0, 2.6, 5.0)),
    "avx2": Cost((1, 2, 4, 8, 32), (1.0, 1.1, 1.55, 2.9, 11.0)),
    "portable": Cost((1, 2, 4, 8), (1.0, 1.5, 2.8, 5.2)),
}


@record
class Layer:
    """One layer's weights. Norm scales are float32."""

    attention_norm: jax.Array
    qkv: Weights
    query_norm: jax.Array | None
    key_norm: jax.Array | None
    attention_out: Weights
    mlp_norm: jax.Array
    gate_up: Weights
    down: Weights


class Decoder(nnx.Module):
    """A `Target`. Matmul inputs and the cache have the weights' dtype; all else is float32."""

    def __init__(
        self,
        config: Config,
        embedding: Weights,
        layers: list[Layer],
        norm: jax.Array,
        head: Weights | None,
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
        return _CPU_COSTS[_cpu.instruction_set()] if self.implementation == "ffi" else None

    def init_cache(self, batch: int, slots: int) -> jax.Array:
        config, dtype = self.config, self.dtype
        if self.implementation == "xla" and jax.default_backend() == "cpu":
            dtype = np.dtype(np.float32)  # to update a bfloat16 buffer, XLA may widen all of it
        # On a mesh, a device has only some of the heads.
        layer = self.layers[0]
        kv_heads = (layer.qkv.outputs - layer.attention_out.inputs) // (2 * config.head_dim)
        return jnp.zeros((batch, config.layers, 2, kv_heads, slots, config.head_dim), dtype)

    def forward(self, cache: jax.Array, block: Block) -> tuple[Output, jax.Array]:
        config, valid = self.config, block.valid
        frequencies = np.array(config.rope_frequencies, np.float32)[None, None]
        angles = block.positions[..., None].astype(jnp.float32) * frequencies
        placement = Placement(block.start, valid, block.visible, jnp.cos(angles), jnp.sin(angles))
        x = embed(self.embedding, block.tokens)
        for index, layer in enumerate(self.layers):
            x, cache = _run_layer(
                layer, np.int32(index), x, cache, placement, config, self.implementation
            )
        if block.scored is not None:
            x = jnp.take_along_axis(x, block.scored[..., None], 1, mode="clip")
            valid = jnp.take_along_axis(valid, block.scored, 1, mode="clip")
        logits = linear(
            x,
            self.embedding if self.head is None else self.head,
            valid,
            norm=self.norm,
            epsilon=config.norm_eps,
            zero_rest=True,
            implementation=self.implementation,
        )
        return Output(logits), cache

    def commit(
        self, cache: jax.Array, block: Block, path: jax.Array, count: jax.Array
    ) -> jax.Array:
        return ops.commit_kv(
            cache, block.start, path, count, axis=SLOT_AXIS, implementation=self.implementation
        )


# Under `jit`, every layer shares one trace.
@functools.partial(jax.jit, static_argnames=("config", "implementation"))
def _run_layer(
    layer: Layer,
    index: jax.Array,
    x: jax.Array,
    cache: jax.Array,
    placement: Placement,
    config: Config,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    shared: dict[str, Any] = {"epsilon": config.norm_eps, "implementation": implementation}

    def project(x: jax.Array, weights: Weights, **steps: Any) -> jax.Array:
        return linear(x, weights, placement.valid, **steps, **shared)

    qkv = project(x, layer.qkv, norm=layer.attention_norm)
    cache, attended = attention(
        cache,
        index,
        qkv.reshape(*x.shape[:2], -1, config.head_dim),
        placement,
        query_norm=layer.query_norm,
        key_norm=layer.key_norm,
        **shared,
    )
    x = project(attended, layer.attention_out, residual=x)
    hidden = project(x, layer.gate_up, norm=layer.mlp_norm)
    return project(hidden, layer.down, residual=x), cache
