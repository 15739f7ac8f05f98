"""Measures what attention over a long context costs on this CPU, as a model first loads."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._checkpoint.config import Config
from specjax._nn.kv_cache import KvCache
from specjax._state.cost import Cost
from specjax.models._measured_costs import known_cost, load_or_run

_NODES, _SLOTS, _TURNS = (1, 8), 2048, 3
_BYTES = 64 << 20  # to time: a pass finds its keys and values in no CPU cache


def measured_attention(config: Config, dtype: np.dtype) -> tuple[float, float] | None:
    """One layer's seconds for a slot of context: for a request, and for each of its nodes."""
    if (cost := known_cost(_setup(config, dtype))) is None:
        return None
    per_node = max(0.0, float(np.diff(cost.seconds)[0] / np.diff(cost.nodes)[0]))
    return max(0.0, float(cost.seconds[0]) - per_node), per_node


def load_or_measure_attention(config: Config, dtype: np.dtype) -> None:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # also beside a GPU
        load_or_run(_setup(config, dtype), functools.partial(_measure, config, dtype))


def _setup(config: Config, dtype: np.dtype) -> dict[str, Any]:
    return {"attention": [config.heads, config.kv_heads, config.head_dim, str(dtype)]}


def _measure(config: Config, dtype: np.dtype) -> Cost:
    slot_bytes = 2 * config.kv_heads * config.head_dim * dtype.itemsize
    layers = min(config.layers, -(-_BYTES // (_SLOTS * slot_bytes)))
    cache, least = _empty_cache(config, dtype, layers), np.full(len(_NODES), np.inf)
    counts = jax.device_put([np.full(1, nodes, np.int32) for nodes in _NODES])
    cache = jax.block_until_ready(_run(cache, counts[0], config))[0]  # compiles
    for _ in range(_TURNS):
        for i, count in enumerate(counts):
            began = time.perf_counter()
            cache = jax.block_until_ready(_run(cache, count, config))[0]
            least[i] = min(least[i], time.perf_counter() - began)
    return Cost(np.array(_NODES), least / (layers * _SLOTS))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_cache(config: Config, dtype: np.dtype, layers: int) -> KvCache:
    sizes: dict[str, Any] = {"kv_heads": config.kv_heads, "head_dim": config.head_dim}
    return KvCache.empty(
        1, _SLOTS + _NODES[-1], **sizes, layers=layers, dtype=dtype, implementation="ffi"
    )


@functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
def _run(cache: KvCache, count: jax.Array, config: Config) -> tuple[KvCache, jax.Array]:
    tokens, start = jnp.zeros((1, _NODES[-1]), jnp.int32), jnp.full(1, _SLOTS, jnp.int32)
    block = _targets.chain(tokens, start, count)
    metadata = cache.place(block, config.rope)
    qkv = jnp.zeros((*tokens.shape, config.heads + 2 * config.kv_heads, config.head_dim), "float32")
    layers = jnp.arange(cache.kv.shape[1], dtype=jnp.int32)
    return jax.lax.scan(lambda cache, layer: cache.attend(layer, qkv, metadata), cache, layers)
