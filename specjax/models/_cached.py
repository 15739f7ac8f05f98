"""Gives a cache to a model that was written without one, by standing in for its attention."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend.core import get_opaque_trace_state

from specjax import ops
from specjax._protocols import Block, Output
from specjax._record import record
from specjax.models._wrapped import Wrapped
from specjax.ops._checks import static_int

Attention = Callable[..., jax.Array]
Rows = tuple[jax.Array, jax.Array]  # keys and values, [B, T or S, heads, D]

# These describe a sequence, and mean nothing for a tree over a cache.
_REFUSED = ("bias", "local_window_size", "query_seq_lengths", "key_value_seq_lengths")
_MASK_CHECKED_UP_TO = 4500

_current: contextvars.ContextVar["_Run | None"] = contextvars.ContextVar("run", default=None)


def with_cache(attention_fn: Attention, *, window: int | None = None) -> Attention:
    """An attention function that uses a cache inside an adapter, and is unchanged elsewhere.

    Under `cache=True` it stores its keys and values, and calls `attention_fn` with all that are
    cached and with the tree's mask [B, 1, T, S] in place of the model's. Rotate keys beforehand.

    Args:
        attention_fn: `(query, key, value, mask=...)`, each [B, T, heads, D], like the
            `dot_product_attention` of Linen, NNX or `jax.nn`.
        window: if the model's mask is a sliding window, how many positions it spans, a token's
            own included.
    """
    signature = inspect.signature(attention_fn)
    if "mask" not in signature.parameters:
        raise TypeError(f"attention_fn must take an argument named mask, but takes {signature}")
    if window is not None:
        window = static_int("window", window, 1)
    _, key, value, *_ = signature.parameters

    @functools.wraps(attention_fn)
    def attend(*arguments: Any, **options: Any) -> jax.Array:
        if (run := _current.get()) is None:
            return attention_fn(*arguments, **options)
        call = signature.bind(*arguments, **options)
        call.apply_defaults()
        given = call.arguments
        if refused := [name for name in _REFUSED if given.get(name) is not None]:
            raise ValueError(
                f"attention with a cache cannot take {refused[0]}, which is laid out for a "
                "sequence: use cache=False, or for a window, with_cache(..., window=)"
            )
        (given[key], given[value]), given["mask"] = run.attend(
            (given[key], given[value]), given.get("mask"), window
        )
        if "is_causal" in given:
            given["is_causal"] = False
        return attention_fn(*call.args, **call.kwargs)

    return attend


@record
class CachedModel(Wrapped):
    """Its cache is the keys and values of each call of attention, in the order of the calls."""

    def init_cache(self, batch: int, slots: int) -> list[Rows]:
        one_token = jax.eval_shape(lambda target: target._survey(1, batch).rows, self)
        return jax.tree.map(
            lambda rows: jnp.zeros((batch, slots, *rows.shape[2:]), rows.dtype), one_token
        )

    def forward(self, cache: list[Rows], block: Block) -> tuple[Output, list[Rows]]:
        run = _Run(block.tokens.shape, cache, block)
        return Output(self._call(run, block.tokens, block.positions)), run.rows

    def commit(
        self, cache: list[Rows], block: Block, path: jax.Array, count: jax.Array
    ) -> list[Rows]:
        return ops.commit_kv(cache, block.start, path, count)

    def _call(self, run: "_Run", tokens: jax.Array, positions: jax.Array) -> jax.Array:
        token = _current.set(run)
        try:
            with linen.intercept_methods(_cache_linen_attention):
                logits = self.logits(tokens, positions)
        finally:
            _current.reset(token)
        if not run.rows:
            raise ValueError(
                "cache=True needs attention to stand in for, and the model ran none: use Flax's "
                "MultiHeadAttention, or wrap its attention function in specjax.models.with_cache"
            )
        return logits

    def _survey(self, length: int, batch: int = 1) -> "_Run":
        """Runs a sequence with no cache, to see what the model hands to its attention."""
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        run = _Run(positions.shape)
        # Low ids often mean padding, which a model may mask.
        self._call(run, jnp.full_like(positions, 5), positions)
        return run

    def _lost_mask(self) -> str | None:
        """For `check_target`, which compares cached with cached and so cannot see this."""
        length = min(self.max_context or _MASK_CHECKED_UP_TO, _MASK_CHECKED_UP_TO)
        for call, wrong in enumerate(np.asarray(_wrong_in_last_row(self, length))):
            if wrong:
                return f"call {call} of attention masks {wrong} of {length} tokens differently"
        return None


@functools.partial(jax.jit, static_argnums=1)
def _wrong_in_last_row(model: CachedModel, length: int) -> jax.Array:
    """Only the masks are computed: the compiler drops the rest of the model."""
    counts = []
    for mask, window in model._survey(length).masks:
        seen = jnp.arange(length) >= length - (window or length)
        own = seen if mask is None else jnp.asarray(mask, bool)[..., -1, :]
        counts.append((own != jnp.broadcast_to(seen, own.shape)).sum(-1).max())
    return jnp.stack(counts)


class _Run:
    """The calls of attention in one call of a model."""

    def __init__(
        self, shape: tuple[int, ...], cache: list[Rows] | None = None, block: Block | None = None
    ) -> None:
        self.rows: list[Rows] = []
        self.masks: list[tuple[Any, int | None]] = []
        self._shape, self._cache, self._block = shape, cache, block
        self._trace = get_opaque_trace_state(convention="flax")

    def attend(self, rows: Rows, mask: Any, window: int | None) -> tuple[Rows, Any]:
        """The keys, values and mask to use in place of the model's."""
        if get_opaque_trace_state(convention="flax") != self._trace:
            raise ValueError(
                "cache=True cannot reach attention inside scan, remat, vmap or jit: call the "
                "layers plainly, use cache=False, or write the target's three methods yourself"
            )
        if any(array.ndim != 4 or array.shape[:2] != self._shape for array in rows):
            raise ValueError(
                f"cache=True needs self-attention over [B, T, heads, D], but tokens "
                f"{list(self._shape)} gave keys {list(rows[0].shape)}"
            )
        self.masks.append((mask, window))
        if self._cache is not None and self._block is not None:
            rows = ops.write_kv(self._cache[len(self.rows)], _contained(rows), self._block.start)
            mask = _mask(self._block, rows[0].shape[1], window)[:, None]
        self.rows.append(rows)
        return rows, mask


def _contained(rows: Rows) -> Rows:
    """Moves a NaN from a value, where a weight of 0 does not stop it, to its key."""
    keys, values = rows
    sound = jnp.isfinite(values).all(-1, keepdims=True)
    return jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)


def _mask(block: Block, slots: int, window: int | None) -> jax.Array:
    if window is None:
        return block.mask(slots)
    positions = jnp.broadcast_to(jnp.arange(slots, dtype=jnp.int32), (len(block.start), slots))
    positions = ops.write_kv(positions, block.positions, block.start)
    return block.mask(slots) & (block.positions[..., None] - positions[:, None] < window)


def cache_nnx_attention(module: nnx.Module) -> None:
    """Readies the attention layers of a module that may be changed."""
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.MultiHeadAttention):
            layer.decode = False
            if _current.get() is not None:
                layer.attention_fn = _standing_in(layer.attention_fn)


def _cache_linen_attention(
    call: Callable[..., Any], arguments: Any, options: Any, context: Any
) -> Any:
    layer = context.module
    if not isinstance(layer, linen.MultiHeadDotProductAttention):
        return call(*arguments, **options)
    # The layer is frozen, but it is `apply`'s own copy.
    own = {"attention_fn": layer.attention_fn, "decode": layer.decode}
    vars(layer).update(attention_fn=_standing_in(layer.attention_fn), decode=False)
    try:
        return call(*arguments, **options)
    finally:
        vars(layer).update(own)


def _standing_in(attention_fn: Attention) -> Attention:
    """Flax's own function gains a cache. Any other may rotate keys, so it must ask for one."""
    plain = getattr(attention_fn, "func", attention_fn)
    if plain in (linen.dot_product_attention, nnx.dot_product_attention):
        return with_cache(attention_fn)

    @functools.wraps(attention_fn)
    def insist(*arguments: Any, **options: Any) -> jax.Array:
        run: Any = _current.get()
        calls = len(run.rows)
        result = attention_fn(*arguments, **options)
        if len(run.rows) == calls:
            raise ValueError(
                f"the attention_fn {getattr(plain, '__name__', plain)} uses no cache: wrap it, or "
                "the function that it calls after rotating keys, in specjax.models.with_cache"
            )
        return result

    return insist
