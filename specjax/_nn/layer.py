"""One transformer layer, as the built-in models and the draft heads run it."""

import dataclasses
import functools
from typing import Any

import jax

from specjax._backends.dispatch import Implementation
from specjax._nn.attention import AttentionMetadata
from specjax._nn.kv_cache import KvCache
from specjax._nn.linear import Linear, add_normed, linear
from specjax._util.records import record


@record
class Layer:
    """One layer's weights. Norm scales are float32, and None leaves a step out."""

    attention_norm: jax.Array | None
    qkv: Linear
    query_norm: jax.Array | None
    key_norm: jax.Array | None
    attention_out: Linear
    mlp_norm: jax.Array
    gate_up: Linear
    down: Linear
    attention_out_norm: jax.Array | None = None
    mlp_out_norm: jax.Array | None = None
    attention_gate: Linear | None = None


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """What a model's layers compute that their weights do not tell.

    Attributes:
        score_scale: multiplies attention's scores; by default `head_dim ** -0.5`.
    """

    epsilon: float
    implementation: Implementation
    gelu: bool = False
    score_scale: float | None = None

    def project(self, x: jax.Array, weights: Linear, live: jax.Array, **steps: Any) -> jax.Array:
        return linear(
            x, weights, live, epsilon=self.epsilon, implementation=self.implementation, **steps
        )

    def add(
        self,
        x: jax.Array,
        hidden: jax.Array,
        weights: Linear,
        live: jax.Array,
        norm: jax.Array | None = None,
    ) -> jax.Array:
        """`x + norm(hidden @ weights)`, which ends each half of a layer."""
        if norm is None:
            return self.project(hidden, weights, live, residual=x)
        out = self.project(hidden, weights, live)
        return add_normed(x, out, norm, epsilon=self.epsilon, implementation=self.implementation)


# Under `jit`, a model's layers share one trace.
@functools.partial(jax.jit, static_argnames="arithmetic")
def run_layer(
    layer: Layer,
    index: jax.Array,
    x: jax.Array,
    cache: KvCache,
    placement: AttentionMetadata,
    arithmetic: LayerConfig,
    residual: jax.Array | None = None,
) -> tuple[jax.Array, KvCache]:
    """Attention and the MLP on `x`, float32 [B, T, H]. `index` is the layer's within `cache`.

    Attention's result is added to `residual`, by default `x`.
    """
    live = placement.valid
    qkv = arithmetic.project(x, layer.qkv, live, norm=layer.attention_norm)
    cache, attended = cache.attend(
        index,
        qkv.reshape(*live.shape, -1, cache.kv.shape[-1]),
        placement,
        query_norm=layer.query_norm,
        key_norm=layer.key_norm,
        epsilon=arithmetic.epsilon,
        scale=arithmetic.score_scale,
    )
    if layer.attention_gate is not None:
        gate = arithmetic.project(x, layer.attention_gate, live, norm=layer.attention_norm)
        attended *= jax.nn.sigmoid(gate).reshape(attended.shape)
    x = x if residual is None else residual
    x = arithmetic.add(x, attended, layer.attention_out, live, layer.attention_out_norm)
    hidden = arithmetic.project(x, layer.gate_up, live, norm=layer.mlp_norm, gelu=arithmetic.gelu)
    return arithmetic.add(x, hidden, layer.down, live, layer.mlp_out_norm), cache
