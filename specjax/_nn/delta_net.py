"""Gated DeltaNet (Yang et al., arXiv 2412.06464) as Qwen3.5 has it.

The C++ walks the tree node by node, a head at a time. `xla` and `pallas` use `delta_rule`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation
from specjax._nn import delta_rule
from specjax._nn.layer import LayerConfig
from specjax._nn.linear import Linear, rms_norm
from specjax._nn.packing import Packing
from specjax._nn.recurrent import Walk, states_held
from specjax._nn.rope import Rope
from specjax._protocols import Block
from specjax._util.checks import Arguments
from specjax._util.indexing import select, take, within
from specjax._util.records import record, static

_LENGTH_EPSILON = 1e-6  # the architecture's, whatever the norms' epsilon is


class DeltaState(NamedTuple):
    """Float32, since every token's rounding would stay in it."""

    window: jax.Array  # [B, width - 1, channels], the convolution's last inputs, oldest first
    memory: jax.Array  # [B, heads, key_dim, value_dim]


class DeltaCache(NamedTuple):
    """One recurrent layer's cache. It is never paged."""

    state: DeltaState
    inputs: Any = None  # the recurrence's, kept from `forward` until `commit`
    updates: delta_rule.Updates | None = None  # likewise; `ffi` computes them again

    def place(self, block: Block, rope: Rope) -> Block:
        """The block is all the metadata that a recurrence needs."""
        return block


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
    ) -> tuple[DeltaCache, jax.Array]:
        """What `commit` needs, and [B, T, heads * value_dim]. What padding gets is unspecified."""
        if implementation != "ffi":
            return self._forward_in_chunks(state, x, block)
        # Passing the state through orders the commit after this read, so XLA need not copy it.
        out = jax.ShapeDtypeStruct((*x.shape[:2], len(self.log_rate) * len(self.norm)), jnp.float32)
        window, memory, y = self._call("delta_net_tree", [*state, out], state, x, block)(
            self.norm,
            *Walk.of(block),
            places=np.int64(states_held(x.shape[1])),
            epsilon=np.float32(self.epsilon),
        )
        return DeltaCache(DeltaState(window, memory), x), y

    def commit(
        self,
        state: DeltaState,
        x: jax.Array,
        updates: delta_rule.Updates | None,
        block: Block,
        path: jax.Array,
        count: jax.Array,
        implementation: Implementation,
    ) -> DeltaState:
        """The state after node `path[count - 1]`, from the fields of `forward`'s cache."""
        arguments = Arguments(B=len(x))
        path, count = arguments.indices("path", path, "B A"), arguments.indices("count", count, "B")
        if implementation == "ffi":
            return DeltaState(*self._call("delta_net_path", [*state], state, x, block)(path, count))
        assert updates is not None
        last = take(path, count.clip(0, path.shape[1])[:, None] - 1)
        moves, last = within(last[:, 0], x.shape[1]), last.clip(0, x.shape[1] - 1)
        accepted = jnp.take_along_axis(block.visible, last[..., None], 1, mode="clip")[:, 0]
        memory = delta_rule.advance(select(block.start == 0, 0, state.memory), updates, accepted)
        window = self._windows(state, x, block, last)[:, 0, 1:]
        return DeltaState(select(moves, window, state.window), select(moves, memory, state.memory))

    def _forward_in_chunks(
        self, state: DeltaState, x: jax.Array, block: Block
    ) -> tuple[DeltaCache, jax.Array]:
        (batch, heads, key_dim, value_dim), nodes = state.memory.shape, x.shape[1]
        channels = len(self.convolution)
        _, gate, strength, step = jnp.split(x, np.cumsum([channels, heads * value_dim, heads]), 2)
        windows = self._windows(state, x, block, jnp.indices((batch, nodes), jnp.int32)[1])
        mixed = jax.nn.silu((windows * self.convolution[:, 0].T[None, None]).sum(2))
        query_key, values = jnp.split(mixed, [channels - heads * value_dim], 2)
        query_key = query_key.reshape(batch, nodes, 2, -1, key_dim).transpose(2, 0, 3, 1, 4)
        query_key *= jax.lax.rsqrt((query_key**2).sum(4, keepdims=True) + _LENGTH_EPSILON)
        queries, keys = jnp.repeat(query_key, heads // query_key.shape[2], 2)
        values = values.reshape(batch, nodes, heads, value_dim).swapaxes(1, 2)
        rate, bias = jnp.exp(self.log_rate)[None, :, None], self.step_bias[None, :, None]
        log_decay, beta = -rate * jax.nn.softplus(step.mT + bias), jax.nn.sigmoid(strength.mT)

        reads, updates = delta_rule.read_tree(
            state.memory, queries, keys, values, log_decay, beta, block
        )
        reads = rms_norm(reads.swapaxes(1, 2) * key_dim**-0.5, self.norm, self.epsilon)
        return DeltaCache(state, x, updates), reads.reshape(gate.shape) * jax.nn.silu(gate)

    def _windows(
        self, state: DeltaState, x: jax.Array, block: Block, nodes: jax.Array
    ) -> jax.Array:
        """The convolution's inputs for `nodes` [B, N], oldest first: [B, N, width, channels]."""
        channels, _, width = self.convolution.shape
        inputs = jnp.concatenate([select(block.start == 0, 0, state.window), x[..., :channels]], 1)
        # Node -1, the root's parent, is the newest committed input, and node -2 the one before.
        lineage = [nodes]
        for _ in range(width - 1):
            lineage.append(
                jnp.where(lineage[-1] < 0, lineage[-1] - 1, take(block.parents, lineage[-1]))
            )
        index = jnp.stack(lineage[::-1], 2) + width - 1
        return jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(inputs, index)

    def _call(
        self, name: str, results: list, state: DeltaState, x: jax.Array, block: Block
    ) -> functools.partial:
        """A C++ handler, bound to the operands that the tree's and the path's have in common."""
        shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        operands = *state, x, self.convolution, self.log_rate, self.step_bias, block.start
        return functools.partial(native.call, name, shapes, *operands, in_place={0: 0, 1: 1})


@record
class DeltaMixer:
    """A `DeltaNet` between its two projections, in place of a layer's attention."""

    norm: jax.Array
    into: Linear
    net: DeltaNet
    out: Linear

    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array,
        cache: DeltaCache,
        _: Any,
        block: Block,
        packing: Packing,
        config: LayerConfig,
    ) -> tuple[jax.Array, DeltaCache]:
        inputs = packing.unpack(config.project(x, self.into, packing.live, norm=self.norm))
        cache, mixed = self.net.forward(cache.state, inputs, block, config.implementation)
        return config.add(residual, packing.pack(mixed), self.out, packing.live), cache
