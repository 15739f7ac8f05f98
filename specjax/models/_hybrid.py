"""Qwen3.5's decoder, in which most layers have a Gated DeltaNet in place of attention."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from specjax._nn.delta_net import DeltaNet, DeltaState
from specjax._nn.kv_cache import KvCache
from specjax._nn.layer import LayerConfig, run_layer
from specjax._nn.linear import Linear
from specjax._protocols import Block
from specjax._util.records import record
from specjax.models._decoder import Decoder


@record
class DeltaLayer:
    """One recurrent layer's weights. Norm scales are float32."""

    input_norm: jax.Array
    into: Linear
    net: DeltaNet
    out: Linear
    mlp_norm: jax.Array
    gate_up: Linear
    down: Linear
    mlp_out_norm: jax.Array | None


class HybridCache(NamedTuple):
    """Both kinds of state have requests in the same rows. Only the keys and values are paged."""

    attention: KvCache
    states: tuple[DeltaState, ...]
    inputs: tuple[jax.Array, ...] = ()  # of each recurrence, from `forward` until `commit`


class HybridDecoder(Decoder):
    def init_cache(self, batch: int, slots: int) -> HybridCache:
        states = tuple(net.init_state(batch) for net in self._nets)
        return HybridCache(self._empty_kv(batch, slots, len(self.layers) - len(states)), states)

    def commit(
        self, cache: HybridCache, block: Block, path: jax.Array, count: jax.Array
    ) -> HybridCache:
        states = tuple(
            _commit_net(net, state, x, block, path, count, self.implementation)
            for net, state, x in zip(self._nets, cache.states, cache.inputs, strict=True)
        )
        return HybridCache(cache.attention.commit(block.start, path, count), states)

    @property
    def _nets(self) -> list[DeltaNet]:
        return [layer.net for layer in self.layers if isinstance(layer, DeltaLayer)]

    def _run_layers(
        self, x: jax.Array, cache: HybridCache, block: Block
    ) -> tuple[list[jax.Array], HybridCache]:
        attention, hidden = cache.attention, [x]
        placement = attention.place(block, self.config.rope_frequencies)
        states: list[DeltaState] = []
        inputs: list[jax.Array] = []
        for i, layer in enumerate(self.layers):
            if isinstance(layer, DeltaLayer):
                state = cache.states[len(states)]
                x, state, projected = _run_delta_layer(layer, x, state, block, self.arithmetic)
                states.append(state)
                inputs.append(projected)
            else:
                index = np.int32(i - len(states))
                x, attention = run_layer(layer, index, x, attention, placement, self.arithmetic)
            hidden.append(x)
        return hidden, HybridCache(attention, tuple(states), tuple(inputs))


# Under `jit`, a model's layers share one trace.
_commit_net = jax.jit(DeltaNet.commit, static_argnames="implementation")


@functools.partial(jax.jit, static_argnames="arithmetic")
def _run_delta_layer(
    layer: DeltaLayer, x: jax.Array, state: DeltaState, block: Block, arithmetic: LayerConfig
) -> tuple[jax.Array, DeltaState, jax.Array]:
    live = block.valid
    projected = arithmetic.project(x, layer.into, live, norm=layer.input_norm)
    state, read = layer.net.forward(state, projected, block, arithmetic.implementation)
    x = arithmetic.add(x, read, layer.out, live)
    hidden = arithmetic.project(x, layer.gate_up, live, norm=layer.mlp_norm)
    return arithmetic.add(x, hidden, layer.down, live, layer.mlp_out_norm), state, projected
