"""The decoder of every built-in family."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from specjax._backends import cpu
from specjax._backends.dispatch import Implementation
from specjax._checkpoint.config import Config
from specjax._drafting import weight_bytes
from specjax._nn import kv_cache
from specjax._nn.delta_net import DeltaCache, DeltaMixer, DeltaNet
from specjax._nn.experts import Experts
from specjax._nn.kv_cache import RING_BLOCK, KvCache, Paging
from specjax._nn.layer import Attention, Layer, LayerConfig, run_layers
from specjax._nn.linear import Linear, embed, rms_norm
from specjax._nn.packing import Packing
from specjax._protocols import Block, Output
from specjax._state.cost import Cost, backend_cost
from specjax._util.checks import INT32, is_traced, static_int
from specjax.models._attention_costs import load_or_measure_attention, measured_attention
from specjax.models._default_costs import default_cost
from specjax.models._expert_costs import cost_with_experts
from specjax.models._measured_costs import load_or_measure, measured_cost

# Under `jit`, a model's layers share one trace.
_commit_delta = jax.jit(DeltaNet.commit, static_argnames="implementation")


@jax.custom_jvp
def _refuse_nnx_grad(norm: jax.Array, hidden: jax.Array) -> jax.Array:
    """The final norm's weights, unless they are all that is being differentiated.

    `nnx.grad` sees only `nnx.Param`s, which packed matrices cannot be. With none it would return an
    empty gradient in silence, so the norm is one.
    """
    return norm


@functools.partial(_refuse_nnx_grad.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> Any:
    if isinstance(tangents[1], SymbolicZero):
        raise TypeError(
            "nnx.grad does not see a built-in model's weights: load it with implementation='xla',"
            " and use jax.grad"
        )
    return primals[0], tangents[0]


class Decoder(nnx.Module):
    """A `Target`. A matmul's input has its matrix's dtype, and other activations are float32."""

    paging: Paging | None = None
    _separable_rows = True
    _has_kv_caches = True

    def __init__(
        self,
        config: Config,
        embedding: Linear,
        layers: list[Layer],
        norm: jax.Array,
        head: Linear | None,
        implementation: Implementation,
        cache_dtype: np.dtype,
    ) -> None:
        self.config, self.cache_dtype = config, cache_dtype
        self.implementation = implementation
        self.embedding = nnx.data(embedding)
        self.layers = nnx.data(layers)
        self.norm = nnx.Param(norm)  # the only one: see `_refuse_nnx_grad`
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
        if self._mixtures:
            return cost_with_experts(self._dense_cost, self._mixtures, self._bytes_read)
        return self._matmul_cost

    @property
    def _dense_cost(self) -> Cost | None:
        return (self._matmul_cost or backend_cost()) if self._mixtures else None

    @property
    def _matmul_cost(self) -> Cost | None:
        if self.implementation != "ffi":
            return None
        mlps = [layer.mlp for layer in self.layers]
        quantized = mlps[-1].down.quantized
        return measured_cost(mlps) or default_cost(cpu.instruction_set(), self.dtype, quantized)

    @property
    def _mixtures(self) -> list[Experts]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]

    @property
    def _context_cost(self) -> tuple[float, float] | None:
        if self.implementation != "ffi":  # only its attention is measured
            return None
        mlps = [layer.mlp for layer in self.layers]
        cost, attention = measured_cost(mlps), measured_attention(self.config, self.cache_dtype)
        if cost is None or attention is None:
            return None
        plain_pass = cost.seconds[0] * self._bytes_read / weight_bytes(mlps)
        pairs = zip(self.layers, self.config.layer_windows, strict=True)
        full = sum(isinstance(layer.mixer, Attention) and window is None for layer, window in pairs)
        return attention[0] * full / plain_pass, attention[1] * full / plain_pass

    @property
    def _bytes_read(self) -> int:
        """The weights that one node is multiplied by."""
        return weight_bytes((list(self.layers), self.head or self.embedding))

    def _measure_cost(self) -> None:
        if self.implementation == "ffi" and not is_traced(self):
            load_or_measure(mlps := [layer.mlp for layer in self.layers], self._layer_config)
            if measured_cost(mlps) is not None:
                load_or_measure_attention(self.config, self.cache_dtype)

    @property
    def _packs_nodes(self) -> bool:
        return not self.skips_padding

    @property
    def _layer_config(self) -> LayerConfig:
        config = self.config
        return LayerConfig(
            config.norm_eps,
            self.implementation,
            config.gelu,
            config.score_scale,
            config.residual_scale,
        )

    @property
    def reserve(self) -> Callable[[Any, jax.Array], tuple[Any, jax.Array]] | None:
        return None if self.paging is None else kv_cache.reserve

    def paged(self, *, pages: int, page_size: int = 16) -> Self:
        """See `Model.paged`."""
        page_size = static_int("page_size", page_size, 1, INT32.max // 2)
        pages = static_int("pages", pages, 1, INT32.max // page_size)
        paged = jax.tree.map(lambda weights: weights, self)
        paged.paging = Paging(pages, page_size)
        return paged

    def _without_pages(self) -> Self:
        if self.paging is None:
            return self
        dense = jax.tree.map(lambda weights: weights, self)
        dense.paging = None
        return dense

    def init_cache(self, batch: int, slots: int) -> Any:
        return tuple(self._init_group(g, batch, slots) for g in range(max(self._cache_groups) + 1))

    def forward(self, cache: Any, block: Block) -> tuple[Output, Any]:
        packing = Packing.of(block.valid, block._max_mean_nodes if self._packs_nodes else None)
        x, valid = embed(self.embedding, packing.pack(block.tokens)), packing.live
        if (scale := self.config.embedding_scale) is not None:
            x *= np.float32(self.dtype.type(scale))  # Gemma rounds it like a weight
        blocks, ropes = [block] * len(cache), self.config.layer_ropes
        groups, config = self._cache_groups, self._layer_config
        states, cache = run_layers(
            self.layers, x, cache, blocks, groups, ropes, config, packing=packing
        )
        x, norm = states[-1], _refuse_nnx_grad(self.norm.get_value(), states[-1])
        features = self._features(states, norm, packing, block)
        if block.scored is not None:
            x = jnp.take_along_axis(packing.unpack(x), block.scored[..., None], 1, mode="clip")
            valid = jnp.take_along_axis(block.valid, block.scored, 1, mode="clip")
            packing = Packing(valid)
        head = self.embedding if self.head is None else self.head
        if self.config.logit_scale != 1:
            norm *= self.config.logit_scale  # far fewer numbers than the logits
        logits = config.project(x, head, valid, norm=norm, zero_rest=block._reads_padding)
        return Output(packing.unpack(logits), features), cache

    def commit(self, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
        def commit_group(group: int, part: Any) -> Any:
            if isinstance(part, KvCache):
                return part.commit(block.start, path, count)
            net = self.layers[self._cache_groups.index(group)].mixer.net
            return DeltaCache(_commit_delta(net, *part, block, path, count, self.implementation))

        return tuple(commit_group(group, part) for group, part in enumerate(cache))

    @property
    def _cache_groups(self) -> list[int]:
        """Each layer's index into the cache. Attention layers with one window may share one."""
        if kv_cache.is_unstacked(self.implementation, self.paging):
            return list(range(len(self.layers)))
        groups: dict[Any, int] = {}
        pairs = enumerate(zip(self.layers, self.config.layer_windows, strict=True))
        keys = (w if isinstance(layer.mixer, Attention) else ("own", i) for i, (layer, w) in pairs)
        return [groups.setdefault(key, len(groups)) for key in keys]

    def _init_group(self, group: int, batch: int, slots: int) -> KvCache | DeltaCache:
        first = self._cache_groups.index(group)
        if isinstance(mixer := self.layers[first].mixer, DeltaMixer):
            return DeltaCache(mixer.net.init_state(batch))
        # Under tensor parallelism, only the weights tell this device's share of the KV heads.
        kv_heads = (mixer.qkv.outputs - mixer.out.inputs) // (2 * self.config.head_dim)
        return KvCache.empty(
            batch,
            slots,
            layers=self._cache_groups.count(group),
            kv_heads=kv_heads,
            head_dim=self.config.head_dim,
            dtype=self.cache_dtype,
            implementation=self.implementation,
            window=self.config.layer_windows[first],
            paging=self.paging,
        )

    def _features(
        self, states: list[jax.Array], norm: jax.Array, packing: Packing, block: Block
    ) -> jax.Array | None:
        if not block.taps:
            return None
        last = len(states) - 1
        if not all(0 <= tap <= last for tap in block.taps):
            raise ValueError(f"taps must be from 0 to the model's {last} layers, got {block.taps}")
        states = [*states[:last], rms_norm(states[last], norm, self.config.norm_eps)]
        features = packing.unpack(jnp.stack([states[tap] for tap in block.taps], 2))
        return jnp.where(block.valid[..., None, None], features, 0)
