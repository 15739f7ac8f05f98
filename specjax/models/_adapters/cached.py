"""A target from a model that was written with no cache, whose attention gains one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from specjax import ops
from specjax._protocols import Block, Output
from specjax._util.records import record
from specjax.models._adapters.attention_interceptor import Rows, Run
from specjax.models._adapters.flax_layers import cache_linen_attention
from specjax.models._adapters.wrapped import Wrapped

_MASK_CHECKED_UP_TO = 4500


@record
class CachedModel(Wrapped):
    """Its cache is the keys and values of each call of attention, in the order of the calls."""

    def init_cache(self, batch: int, slots: int) -> list[Rows]:
        one_token = jax.eval_shape(lambda target: target._watched(batch, 1).cache, self)
        return jax.tree.map(
            lambda rows: jnp.zeros((*rows.shape[:2], slots, rows.shape[3]), rows.dtype), one_token
        )

    def forward(self, cache: list[Rows], block: Block) -> tuple[Output, list[Rows]]:
        run = Run(block.positions, (cache, block))
        return Output(self._call(run, block.tokens)), run.cache

    def commit(
        self, cache: list[Rows], block: Block, path: jax.Array, count: jax.Array
    ) -> list[Rows]:
        return ops.commit_kv(cache, block.start, path, count, axis=2)

    def _call(self, run: Run, tokens: jax.Array) -> jax.Array:
        with run.standing_in(), linen.intercept_methods(cache_linen_attention):
            logits = self.logits(tokens, run.positions)
        if not run.cache:
            raise ValueError(
                "cache=True needs attention to stand in for, and the model ran none: use Flax's "
                "MultiHeadAttention (NNX's under from_nnx), or wrap the attention function in "
                "specjax.models.with_cache"
            )
        return logits

    def _watched(self, batch: int, length: int) -> Run:
        """Runs a sequence with no cache, to see what the model hands to its attention."""
        run = Run(jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length)), None)
        # Low ids often mean padding, which a model may mask.
        self._call(run, jnp.full_like(run.positions, 5))
        return run

    def _lost_mask(self) -> str | None:
        """For `check_target`, which compares cached with cached and so cannot see this."""
        length = min(self.max_context or _MASK_CHECKED_UP_TO, _MASK_CHECKED_UP_TO)
        counts = np.asarray(_masked_otherwise(self, length))
        if not counts.any():
            return None
        call, end = np.argwhere(counts)[0]
        return (
            f"at the {('first', 'last')[end]} position, call {call} of attention masks "
            f"{counts[call, end]} of {length} tokens differently"
        )


@functools.partial(jax.jit, static_argnums=1)
def _masked_otherwise(model: CachedModel, length: int) -> jax.Array:
    """int [calls, 2]: how many tokens the model's mask and the cache's disagree on.

    The first position shows a mask that looks ahead, and the last a window. Only the masks are
    computed: the compiler drops the rest of the model.
    """
    behind = np.array([[0], [length - 1]]) - np.arange(length)
    counts = []
    for mask, is_causal, window in model._watched(1, length).maskings:
        mask = jnp.atleast_2d(jnp.asarray(True if mask is None else mask, bool))
        ends = jnp.stack([mask[..., 0, :], mask[..., -1, :]], -2).reshape(-1, 2, mask.shape[-1])
        own = ends & ((behind >= 0) | (not is_causal))[None]
        cached = (behind >= 0) & (behind < (window or length))
        counts.append((own != cached[None]).sum(-1).max(0))
    return jnp.stack(counts)
