"""Has Flax's own attention layers call `with_cache`, with no change to the user's modules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx

from specjax.models._adapters.attention_interceptor import (
    Attention,
    current_interceptor,
    with_cache,
)

_PLAIN = linen.dot_product_attention, nnx.dot_product_attention, jax.nn.dot_product_attention
_WITH_ROPE = getattr(nnx, "dot_product_attention_with_rope", None)  # flax 0.12.8 lacks it


def cache_nnx_attention(module: nnx.Module) -> None:
    """Gives the attention layers a cache. It changes `module` in place, so pass a copy."""
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.MultiHeadAttention):
            layer.decode = False
            if current_interceptor.get() is not None:
                layer.attention_fn = _add_cache(layer.attention_fn)


def cache_linen_attention(
    call: Callable[..., Any], arguments: Any, options: Any, context: Any
) -> Any:
    """An interceptor for `linen.intercept_methods`."""
    layer = context.module
    if not isinstance(layer, linen.MultiHeadDotProductAttention):
        return call(*arguments, **options)
    # The layer is frozen, but it is `apply`'s own copy.
    own = {"attention_fn": layer.attention_fn, "decode": layer.decode}
    vars(layer).update(attention_fn=_add_cache(layer.attention_fn), decode=False)
    try:
        return call(*arguments, **options)
    finally:
        vars(layer).update(own)


def _add_cache(attention_fn: Any) -> Attention:
    """Wraps Flax's own attention functions. Any other may apply RoPE, so its author must."""
    plain = getattr(attention_fn, "func", attention_fn)
    if plain in _PLAIN:
        return with_cache(attention_fn)
    if plain is _WITH_ROPE and plain is not attention_fn:
        return functools.partial(_attend_with_rope, **attention_fn.keywords)

    @functools.wraps(attention_fn)
    def require_cache(*arguments: Any, **options: Any) -> jax.Array:
        interceptor: Any = current_interceptor.get()
        calls = len(interceptor.cache)
        result = attention_fn(*arguments, **options)
        if len(interceptor.cache) == calls:
            raise ValueError(
                f"the attention_fn {getattr(plain, '__name__', plain)} uses no cache: wrap it, or "
                "the function that it calls after rotating keys, in specjax.models.with_cache"
            )
        return result

    return require_cache


def _attend_with_rope(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    rope: Callable[[jax.Array, jax.Array], jax.Array],
    input_positions: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """NNX's `dot_product_attention_with_rope`, but with separate positions for each request."""
    interceptor: Any = current_interceptor.get()
    positions = interceptor.positions if input_positions is None else input_positions
    by_head = jax.vmap(rope, in_axes=(1, None), out_axes=1)
    query, key = (jax.vmap(by_head)(x, positions) for x in (query, key))
    return with_cache(nnx.dot_product_attention)(query, key, value, **options)
