"""Gated DeltaNet (Yang et al., arXiv 2412.06464) as Qwen3.5 has it.

`scan_tree` and `scan_path` over `_step` define it. The C++ does the same a head at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation
from specjax._nn.layer import LayerConfig
from specjax._nn.linear import Linear, rms_norm
from specjax._nn.recurrent import Walk, scan_path, scan_tree, states_held
from specjax._protocols import Block
from specjax._util.checks import Arguments
from specjax._util.records import record, static

_LENGTH_EPSILON = 1e-6  # the architecture's, whatever the norms' epsilon is


class DeltaState(NamedTuple):
    """Float32, since every token's rounding would stay in it."""

    window: jax.Array  # [B, width - 1, channels], the convolution's last inputs, oldest first
    memory: jax.Array  # [B, heads, key_dim, value_dim]


@record
class DeltaNet:
    """The recurrence's weights, all float32.

    Its input for a node is queries, keys and values, which are the convolution's channels; then
    the output's gates; then for each head the write strength (beta) and the time step (dt).
    """

    convolution: jax.Array  # [channels, 1, width]
    log_rate: jax.Array  # [heads]
    step_bias: jax.Array  # [heads]
    norm: jax.Array  # [value_dim]
    key_dim: int = static()
    epsilon: float = static()

    def init_state(self, batch: int) -> DeltaState:
        channels, _, width = self.convolution.shape
        return DeltaState(
            jnp.zeros((batch, width - 1, channels), jnp.float32),
            jnp.zeros((batch, len(self.log_rate), self.key_dim, len(self.norm)), jnp.float32),
        )

    def forward(
        self, state: DeltaState, x: jax.Array, block: Block, implementation: Implementation
    ) -> tuple[DeltaState, jax.Array]:
        """The state as it was, and [B, T, heads * value_dim]. What padding gets is unspecified."""
        if implementation != "ffi":
            return state, scan_tree(self._step, state, x, block)
        # Passing the state through orders the commit after this read, so XLA need not copy it.
        out = jax.ShapeDtypeStruct((*x.shape[:2], len(self.log_rate) * len(self.norm)), jnp.float32)
        window, memory, y = self._call("delta_net_tree", [*state, out], state, x, block)(
            self.norm,
            *Walk.of(block),
            places=np.int64(states_held(x.shape[1])),
            epsilon=np.float32(self.epsilon),
        )
        return DeltaState(window, memory), y

    def commit(
        self,
        state: DeltaState,
        x: jax.Array,
        block: Block,
        path: jax.Array,
        count: jax.Array,
        implementation: Implementation,
    ) -> DeltaState:
        if implementation != "ffi":
            return scan_path(self._step, state, x, block, path, count)
        arguments = Arguments(B=len(x))
        accepted = arguments.indices("path", path, "B A"), arguments.indices("count", count, "B")
        return DeltaState(*self._call("delta_net_path", [*state], state, x, block)(*accepted))

    def _step(self, state: DeltaState, x: jax.Array) -> tuple[DeltaState, jax.Array]:
        (heads, key_dim, value_dim), channels = state.memory.shape, len(self.convolution)
        newest, gate, strength, step = jnp.split(x, np.cumsum([channels, heads * value_dim, heads]))
        window = jnp.concatenate([state.window, newest[None]])
        mixed = jax.nn.silu((window * self.convolution[:, 0].T).sum(0))
        query_key, value = jnp.split(mixed, [channels - heads * value_dim])
        query_key = query_key.reshape(2, -1, key_dim, 1)
        query_key *= jax.lax.rsqrt((query_key**2).sum(2, keepdims=True) + _LENGTH_EPSILON)
        query, key = jnp.repeat(query_key, heads // query_key.shape[1], 1)

        decay = jnp.exp(-jnp.exp(self.log_rate) * jax.nn.softplus(step + self.step_bias))
        memory = state.memory * decay[:, None, None]
        error = value.reshape(heads, value_dim) - (memory * key).sum(1)
        memory += key * (error * jax.nn.sigmoid(strength)[:, None])[:, None]
        read = rms_norm((memory * query).sum(1) * key_dim**-0.5, self.norm, self.epsilon)
        return DeltaState(window[1:], memory), read.ravel() * jax.nn.silu(gate)

    def _call(
        self, name: str, results: list, state: DeltaState, x: jax.Array, block: Block
    ) -> functools.partial:
        """A C++ handler, bound to the operands that the tree's and the path's have in common."""
        shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        operands = *state, x, self.convolution, self.log_rate, self.step_bias, block.start
        return functools.partial(native.call, name, shapes, *operands, in_place={0: 0, 1: 1})


class DeltaCache(NamedTuple):
    """One recurrent layer's cache. It is never paged."""

    state: DeltaState
    inputs: Any = None  # the recurrence's, kept from `forward` until `commit`

    def place(self, block: Block, inv_freq: Any) -> Block:
        """The block is all the metadata that a recurrence needs."""
        return block


@record
class DeltaMixer:
    """A `DeltaNet` between its two projections, in place of a layer's attention."""

    norm: jax.Array
    into: Linear
    net: DeltaNet
    out: Linear

    def __call__(
        self, x: Any, residual: Any, cache: DeltaCache, _: Any, block: Block, config: LayerConfig
    ) -> tuple[jax.Array, DeltaCache]:
        inputs = config.project(x, self.into, block.valid, norm=self.norm)
        state, mixed = self.net.forward(cache.state, inputs, block, config.implementation)
        return config.add(residual, mixed, self.out, block.valid), DeltaCache(state, inputs)
