"""Intercepts a model's attention function, and gives it a KV cache."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from specjax import ops
from specjax._protocols import Block
from specjax._util.checks import static_int

Attention = Callable[..., jax.Array]
KeysValues = tuple[jax.Array, jax.Array]

# These describe a sequence, and mean nothing for a tree over a cache.
_REFUSED = ("bias", "local_window_size", "query_seq_lengths", "key_value_seq_lengths")

current_interceptor: ContextVar["AttentionInterceptor | None"] = ContextVar("current", default=None)


def with_cache(attention_fn: Attention, *, window: int | None = None) -> Attention:
    """An attention function that uses a cache inside an adapter, and is unchanged elsewhere.

    Under `cache=True` it stores its keys and values, and calls `attention_fn` with all that are
    cached and with the tree's mask, bool [B, 1, T, S], in place of the model's. Rotate keys
    beforehand.

    Args:
        attention_fn: `(query, key, value, mask=...)`, each [B, T, heads, D], like the
            `dot_product_attention` of Linen, NNX or `jax.nn`.
        window: if the model's mask is a sliding window, how many positions it spans, a token's
            own included.
    """
    signature = inspect.signature(attention_fn)
    names = list(signature.parameters)
    if "mask" not in names[3:]:
        raise TypeError(
            "attention_fn must take query, key, value and an argument named mask, "
            f"but takes {signature}"
        )
    if window is not None:
        window = static_int("window", window, 1)
    defaults = {
        x.name: x.default for x in signature.parameters.values() if x.default is not x.empty
    }

    @functools.wraps(attention_fn)
    def attend(*arguments: Any, **options: Any) -> jax.Array:
        if (interceptor := current_interceptor.get()) is None:
            return attention_fn(*arguments, **options)
        given = defaults | dict(zip(names, arguments, strict=False)) | options
        if refused := [name for name in _REFUSED if given.get(name) is not None]:
            raise ValueError(
                f"attention with a cache cannot take {refused[0]}, which is laid out for a "
                "sequence: use cache=False, or for a window, mask= and with_cache(..., window=)"
            )
        query, key, value = (given.pop(name) for name in names[:3])
        masking = Masking(given["mask"], given.get("is_causal", False), window)
        (key, value), given["mask"] = interceptor.attend((key, value), masking)
        if masking.is_causal:
            given["is_causal"] = False
        return attention_fn(query, key, value, **given)

    return attend


class Masking(NamedTuple):
    """What a model asked one call of attention to hide, and the window that it declared."""

    mask: Any
    is_causal: bool
    window: int | None


class AttentionInterceptor:
    """Intercepts the attention calls of one forward pass. With no cache, it only records them.

    Attributes:
        positions: int32 [B, T].
        cache: for each call so far, keys and values [B, heads, S, D]; with no cache, S is T.
        maskings: for each call so far.
    """

    def __init__(self, positions: jax.Array, cached: tuple[list[KeysValues], Block] | None) -> None:
        self.positions, self._cached = positions, cached
        self.cache: list[KeysValues] = []
        self.maskings: list[Masking] = []
        self._trace = get_opaque_trace_state(convention="flax")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        token = current_interceptor.set(self)
        try:
            yield
        finally:
            current_interceptor.reset(token)

    def attend(self, kv: KeysValues, masking: Masking) -> tuple[KeysValues, Any]:
        """The keys and values [B, S, heads, D] and the mask to use in place of the model's."""
        self._check(kv)
        # Heads come first, as matmuls need them, or XLA would transpose the cache in every pass.
        stored, mask = _swap_heads_and_slots(_move_nans_to_keys(kv)), masking.mask
        if self._cached is not None:
            cache, block = self._cached
            stored = ops.write_kv(cache[len(self.cache)], stored, block.start, axis=2)
            mask = _mask(block, stored[0].shape[2], masking.window)[:, None]
        self.cache.append(stored)
        self.maskings.append(masking)
        return _swap_heads_and_slots(stored), mask

    def _check(self, kv: KeysValues) -> None:
        if get_opaque_trace_state(convention="flax") != self._trace:
            raise ValueError(
                "cache=True cannot reach attention inside scan, remat, vmap or jit: call the "
                "layers plainly, use cache=False, or write the target's three methods yourself"
            )
        if any(array.ndim != 4 or array.shape[:2] != self.positions.shape for array in kv):
            raise ValueError(
                f"cache=True needs self-attention over [B, T, heads, D], but tokens "
                f"{list(self.positions.shape)} gave keys {list(kv[0].shape)}"
            )


def _swap_heads_and_slots(kv: KeysValues) -> KeysValues:
    return kv[0].swapaxes(1, 2), kv[1].swapaxes(1, 2)


def _move_nans_to_keys(kv: KeysValues) -> KeysValues:
    """A mask hides a NaN key but not a NaN value (0 * NaN is NaN), so move it to the key."""
    keys, values = kv
    finite = jnp.isfinite(values).all(-1, keepdims=True)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def _mask(block: Block, slots: int, window: int | None) -> jax.Array:
    if window is None:
        return block.mask(slots)
    positions = jnp.broadcast_to(jnp.arange(slots, dtype=jnp.int32), (len(block.start), slots))
    positions = ops.write_kv(positions, block.positions, block.start)
    return block.mask(slots) & (block.positions[..., None] - positions[:, None] < window)
