"""A mixture of experts: a router sends each token through a few of many gated MLPs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import dispatch, looping_on_cpu
from specjax._nn.layer import LayerConfig
from specjax._nn.linear import Linear, linear, rms_norm
from specjax._util.records import record, static

_SMALLEST_TILE = 4  # tokens


@record
class Experts:
    """In place of a layer's `Mlp`. A call returns `x + mixture(x)`.

    Attributes:
        router: gives a logit for each expert, and then one for the shared expert, if there is one.
        gate_up: like `down`, one matrix for each expert on this device, along a leading axis.
        shared: the `gate_up` and `down` of an expert that every token goes through, or None.
        top_k: how many experts a token chooses.
        normalize: whether their probabilities are scaled to a sum of 1.
        axis: the mesh axis over which the experts, and the shared expert's width, are sharded.
    """

    norm: jax.Array
    router: Linear
    gate_up: Linear
    down: Linear
    shared: tuple[Linear, Linear] | None
    top_k: int = static()
    normalize: bool = static()
    axis: str | None = static()

    @property
    def count(self) -> int:
        """Of the routed experts, on all devices together."""
        return self.router.outputs - (self.shared is not None)

    @property
    def routed_bytes(self) -> int:
        matrices = self.gate_up.matrix, self.down.matrix
        return sum(matrix.size * matrix.dtype.itemsize for matrix in matrices)

    def __call__(self, x: jax.Array, live: jax.Array, config: LayerConfig) -> jax.Array:
        shape, x, live = x.shape, x.reshape(live.size, -1), live.ravel()
        logits = config.project(x, self.router, live, norm=self.norm)
        # Devices add up their parts once, at the end.
        shard = np.int32(0) if self.axis is None else jax.lax.axis_index(self.axis)
        out = x if self.axis is None else jnp.where(shard == 0, x, 0)
        if self.shared is not None:
            gate_up, down = self.shared
            hidden = config.project(x, gate_up, live, norm=self.norm, gelu=config.gelu)
            logits, hidden = logits[:, :-1], hidden * jax.nn.sigmoid(logits[:, -1:])
            out = config.add(out, hidden, dataclasses.replace(down, row_parallel_axis=None), live)
        out = dispatch(
            config.implementation if self.gate_up.packed else "xla",
            *(self, x, logits, out, live, shard * self.gate_up.matrix.shape[0]),
            xla=lambda *operands: _add_routed_xla(config, *operands),
            ffi=lambda *operands: _add_routed_ffi(config, *operands),
        )
        return (out if self.axis is None else jax.lax.psum(out, self.axis)).reshape(shape)


def _add_routed_ffi(
    config: LayerConfig,
    experts: Experts,
    x: jax.Array,
    logits: jax.Array,
    residual: jax.Array,
    live: jax.Array,
    first_held: jax.Array,
) -> jax.Array:
    gate_up, down = experts.gate_up, experts.down
    return native.call(
        "experts",
        jax.ShapeDtypeStruct(x.shape, jnp.float32),
        *(x, experts.norm, logits, residual, live, gate_up.matrix, down.matrix, first_held),
        gate_up_format=gate_up.format,
        down_format=down.format,
        width=np.int64(down.inputs),
        top_k=np.int64(experts.top_k),
        epsilon=np.float32(config.epsilon),
        scale=np.float32(config.residual_scale),
        normalize=experts.normalize,
        gelu=config.gelu,
    )


def _add_routed_xla(
    config: LayerConfig,
    experts: Experts,
    x: jax.Array,
    logits: jax.Array,
    residual: jax.Array,
    live: jax.Array,
    first_held: jax.Array,
) -> jax.Array:
    """Groups the tokens into tiles that each have one expert, and multiplies each tile by its own.

    `jax.lax.ragged_dot` would do for plain matrices, but on a CPU it multiplies by every expert,
    and quantized ones would all have to be dequantized for it.
    """
    (tokens, hidden), held = x.shape, experts.gate_up.matrix.shape[0]
    chosen = jax.lax.top_k(logits, experts.top_k)[1]
    weights = jnp.take_along_axis(jax.nn.softmax(logits), chosen, 1, mode="clip")
    if experts.normalize:
        weights /= weights.sum(1, keepdims=True)
    # A tile has room for twice an expert's mean number of tokens, so few experts need a second.
    size = min(tokens, max(_SMALLEST_TILE, -(-2 * chosen.size // experts.count)))
    owners, places = _assign_tiles(jnp.where(live[:, None], chosen - first_held, -1), held, size)

    normed = rms_norm(x, experts.norm, config.epsilon)[:, None].repeat(experts.top_k, 1)
    tiles = jnp.zeros((len(owners) * size, hidden), x.dtype).at[places].set(normed, mode="drop")
    outputs = _run_tiles(experts, tiles.reshape(-1, size, hidden), owners, config.gelu)
    outputs = outputs.reshape(-1, hidden).at[places].get(mode="fill", fill_value=0)
    return residual + config.residual_scale * (weights[..., None] * outputs).sum(1)


def _assign_tiles(chosen: jax.Array, held: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Each tile's expert, or `held` for an empty tile; and each choice's row among the tiles' rows.

    `chosen` is int32 [N, K]. A choice outside the `held` experts gets a row past the last tile.
    There are as many tiles as the worst routing needs.
    """
    used = min(held, chosen.size)
    count = min(used * -(-len(chosen) // size), (chosen.size + used * (size - 1)) // size)
    hits = (chosen[..., None] == np.arange(held, dtype=np.int32)[None, None]).any(1)
    ranks = hits.cumsum(0, dtype=jnp.int32)
    tiles = -(-ranks[-1] // size)
    ends = tiles.cumsum(dtype=jnp.int32)
    owners = (jnp.arange(count, dtype=jnp.int32)[:, None] >= ends[None]).sum(1, dtype=jnp.int32)
    rows = (ends - tiles)[None] * size + ranks - 1
    places = jnp.take_along_axis(rows, chosen.clip(0, held - 1), 1, mode="clip")
    return owners, jnp.where((chosen >= 0) & (chosen < held), places, count * size)


def _run_tiles(experts: Experts, tiles: jax.Array, owners: jax.Array, gelu: bool) -> jax.Array:
    def project(x: jax.Array, matrices: Linear, owner: jax.Array) -> jax.Array:
        matrix = jax.lax.dynamic_index_in_dim(matrices.matrix, owner, keepdims=False)
        own = dataclasses.replace(matrices, matrix=matrix)
        return linear(x, own, jnp.ones(len(x), bool), gelu=gelu, implementation="xla")

    def run(tile: jax.Array, owner: jax.Array) -> jax.Array:
        return project(project(tile, experts.gate_up, owner), experts.down, owner)

    def run_unless_empty(operands: Any) -> jax.Array:
        is_used = operands[1] < experts.gate_up.matrix.shape[0]
        return jax.lax.cond(is_used, run, lambda tile, _: tile, *operands)

    return looping_on_cpu(
        "xla",
        loop=lambda: jax.lax.map(run_unless_empty, (tiles, owners)),
        at_once=lambda: jax.vmap(run)(tiles, owners),
    )
