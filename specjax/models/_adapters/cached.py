"""A target that adds a KV cache to a model that was written without one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from specjax import ops
from specjax._protocols import Block, Output
from specjax._util.records import record
from specjax.models._adapters.attention_interceptor import AttentionInterceptor, KeysValues
from specjax.models._adapters.flax_layers import cache_linen_attention
from specjax.models._adapters.wrapped import Wrapped

_MASK_CHECKED_UP_TO = 4500


@record
class CachedModel(Wrapped):
    """Its cache is the keys and values of each call of attention, in the order of the calls."""

    def init_cache(self, batch: int, slots: int) -> list[KeysValues]:
        one_token = jax.eval_shape(lambda target: target._record_attention(batch, 1).cache, self)
        return jax.tree.map(
            lambda kv: jnp.zeros((*kv.shape[:2], slots, kv.shape[3]), kv.dtype), one_token
        )

    def forward(self, cache: list[KeysValues], block: Block) -> tuple[Output, list[KeysValues]]:
        interceptor = AttentionInterceptor(block.positions, (cache, block))
        return Output(self._call(interceptor, block.tokens)), interceptor.cache

    def commit(
        self, cache: list[KeysValues], block: Block, path: jax.Array, count: jax.Array
    ) -> list[KeysValues]:
        return ops.commit_kv(cache, block.start, path, count, axis=2)

    def _call(self, interceptor: AttentionInterceptor, tokens: jax.Array) -> jax.Array:
        with interceptor.installed(), linen.intercept_methods(cache_linen_attention):
            logits = self.logits(tokens, interceptor.positions)
        if not interceptor.cache:
            raise ValueError(
                "cache=True needs attention to stand in for, and the model ran none: use Flax's "
                "MultiHeadAttention (NNX's under from_nnx), or wrap the attention function in "
                "specjax.models.with_cache"
            )
        return logits

    def _record_attention(self, batch: int, length: int) -> AttentionInterceptor:
        """Runs a sequence with no cache, to see what the model hands to its attention."""
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        interceptor = AttentionInterceptor(positions, None)
        # Low ids often mean padding, which a model may mask.
        self._call(interceptor, jnp.full_like(positions, 5))
        return interceptor

    def _lost_mask(self) -> str | None:
        """How the model's own mask differs from the cache's, if it does. For `check_target`."""
        length = min(self.max_context or _MASK_CHECKED_UP_TO, _MASK_CHECKED_UP_TO)
        counts = np.asarray(_count_mask_differences(self, length))
        if not counts.any():
            return None
        call, end = np.argwhere(counts)[0]
        return (
            f"at the {('first', 'last')[end]} position, call {call} of attention masks "
            f"{counts[call, end]} of {length} tokens differently"
        )


@functools.partial(jax.jit, static_argnums=1)
def _count_mask_differences(model: CachedModel, length: int) -> jax.Array:
    """int [calls, 2]: how many tokens the model's mask and the cache's disagree on.

    The first position shows a mask that looks ahead, and the last a window. Only the masks are
    computed: the compiler drops the rest of the model.
    """
    behind = np.array([[0], [length - 1]]) - np.arange(length)
    counts = []
    for mask, is_causal, window in model._record_attention(1, length).maskings:
        mask = jnp.atleast_2d(jnp.asarray(True if mask is None else mask, bool))
        ends = jnp.stack([mask[..., 0, :], mask[..., -1, :]], -2).reshape(-1, 2, mask.shape[-1])
        own = ends & ((behind >= 0) | (not is_causal))[None]
        cached = (behind >= 0) & (behind < (window or length))
        counts.append((own != cached[None]).sum(-1).max(0))
    return jnp.stack(counts)
