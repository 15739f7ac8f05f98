"""A layer is a mixer and an MLP. Built-in models and draft heads share one loop over layers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax._backends.dispatch import Implementation
from specjax._nn.attention import AttentionMetadata
from specjax._nn.kv_cache import KvCache
from specjax._nn.linear import Linear, add_normed, linear
from specjax._nn.packing import Packing
from specjax._nn.rope import Rope
from specjax._protocols import Block
from specjax._util.records import record


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """What a model's layers compute that their weights do not tell."""

    epsilon: float
    implementation: Implementation
    gelu: bool = False
    score_scale: float | None = None  # multiplies attention's scores; by default head_dim ** -0.5
    residual_scale: float = 1.0  # multiplies what each half of a layer adds, but not its bias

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
        if self.residual_scale != 1:
            hidden *= self.residual_scale
        if norm is None:
            return self.project(hidden, weights, live, residual=x)
        out = self.project(hidden, weights, live)
        return add_normed(x, out, norm, epsilon=self.epsilon, implementation=self.implementation)


@record
class Attention:
    """The usual mixer. Norm scales are float32, and None leaves a step out."""

    norm: jax.Array | None
    qkv: Linear
    query_norm: jax.Array | None
    key_norm: jax.Array | None
    out: Linear
    out_norm: jax.Array | None = None
    gate: Linear | None = None

    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array,
        cache: KvCache,
        index: jax.Array,
        metadata: AttentionMetadata,
        packing: Packing,
        config: LayerConfig,
    ) -> tuple[jax.Array, KvCache]:
        """`residual + attention(x)`, and the cache, of whose layers this is number `index`."""
        live = packing.live
        qkv = config.project(x, self.qkv, live, norm=self.norm)
        cache, attended = cache.attend(
            index,
            packing.unpack(qkv.reshape(*live.shape, -1, cache.head_dim)),
            metadata,
            query_norm=self.query_norm,
            key_norm=self.key_norm,
            epsilon=config.epsilon,
            scale=config.score_scale,
        )
        attended = packing.pack(attended)
        if self.gate is not None:
            gate = config.project(x, self.gate, live, norm=self.norm)
            attended *= jax.nn.sigmoid(gate).reshape(attended.shape)
        return config.add(residual, attended, self.out, live, self.out_norm), cache


@record
class Mlp:
    """The dense gated MLP. A call returns `x + mlp(x)`."""

    norm: jax.Array
    gate_up: Linear
    down: Linear
    out_norm: jax.Array | None

    def __call__(self, x: jax.Array, live: jax.Array, config: LayerConfig) -> jax.Array:
        hidden = config.project(x, self.gate_up, live, norm=self.norm, gelu=config.gelu)
        return config.add(x, hidden, self.down, live, self.out_norm)


@record
class Layer:
    mixer: Any  # a record that is called like `Attention`, such as `DeltaMixer`
    mlp: Any  # a record that is called like `Mlp`, such as `Experts`


def run_layers(
    layers: Sequence[Layer],
    x: jax.Array,
    caches: Sequence[Any],
    blocks: Sequence[Block],
    groups: Sequence[int],
    ropes: Sequence[Rope],
    config: LayerConfig,
    residual: jax.Array | None = None,
    packing: Packing | None = None,
) -> tuple[list[jax.Array], tuple[Any, ...]]:
    """Returns `x`, float32 [B, T, H], followed by each layer's output; and the caches.

    Layer i uses `caches[groups[i]]`, `blocks[groups[i]]` and `ropes[i]`. The first
    mixer's result is added to `residual`, by default `x`. A `packing` applies to all of these.
    """
    caches, states = list(caches), [x]
    metadata_for = functools.cache(lambda g, rope: caches[g].place(blocks[g], rope))
    for i, (layer, group, rope) in enumerate(zip(layers, groups, ropes, strict=True)):
        index, metadata = np.int32(groups[:i].count(group)), metadata_for(group, rope)
        nodes = packing or Packing(metadata.valid)
        x, caches[group] = _run_layer(
            layer, x, residual, caches[group], index, metadata, nodes, config
        )
        states.append(x)
        residual = None
    return states, tuple(caches)


# Under `jit`, a model's layers share one trace.
@functools.partial(jax.jit, static_argnames="config")
def _run_layer(
    layer: Layer,
    x: jax.Array,
    residual: jax.Array | None,
    cache: Any,
    index: jax.Array,
    metadata: Any,
    packing: Packing,
    config: LayerConfig,
) -> tuple[jax.Array, Any]:
    residual = x if residual is None else residual
    x, cache = layer.mixer(x, residual, cache, index, metadata, packing, config)
    return layer.mlp(x, packing.live, config), cache
