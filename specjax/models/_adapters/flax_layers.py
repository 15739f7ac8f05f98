"""Has Flax's own attention layers call `with_cache`, with no change to the user's modules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx

from specjax.models._adapters.attention_interceptor import Attention, current_run, with_cache

_PLAIN = linen.dot_product_attention, nnx.dot_product_attention, jax.nn.dot_product_attention
_WITH_ROPE = getattr(nnx, "dot_product_attention_with_rope", None)  # flax 0.12.8 lacks it


def cache_nnx_attention(module: nnx.Module) -> None:
    """Readies the attention layers of a module that may be changed."""
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.MultiHeadAttention):
            layer.decode = False
            if current_run.get() is not None:
                layer.attention_fn = _cached(layer.attention_fn)


def cache_linen_attention(
    call: Callable[..., Any], arguments: Any, options: Any, context: Any
) -> Any:
    """An interceptor for `linen.intercept_methods`."""
    layer = context.module
    if not isinstance(layer, linen.MultiHeadDotProductAttention):
        return call(*arguments, **options)
    # The layer is frozen, but it is `apply`'s own copy.
    own = {"attention_fn": layer.attention_fn, "decode": layer.decode}
    vars(layer).update(attention_fn=_cached(layer.attention_fn), decode=False)
    try:
        return call(*arguments, **options)
    finally:
        vars(layer).update(own)


def _cached(attention_fn: Any) -> Attention:
    """Flax's own functions gain a cache. Any other may rotate keys, so it must ask for one."""
    plain = getattr(attention_fn, "func", attention_fn)
    if plain in _PLAIN:
        return with_cache(attention_fn)
    if plain is _WITH_ROPE and plain is not attention_fn:
        return functools.partial(_attend_with_rope, **attention_fn.keywords)

    @functools.wraps(attention_fn)
    def insist(*arguments: Any, **options: Any) -> jax.Array:
        run: Any = current_run.get()
        calls = len(run.cache)
        result = attention_fn(*arguments, **options)
        if len(run.cache) == calls:
            raise ValueError(
                f"the attention_fn {getattr(plain, '__name__', plain)} uses no cache: wrap it, or "
                "the function that it calls after rotating keys, in specjax.models.with_cache"
            )
        return result

    return insist


def _attend_with_rope(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    rope: Callable[[jax.Array, jax.Array], jax.Array],
    input_positions: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """As NNX's, which cannot give each request positions of its own."""
    run: Any = current_run.get()
    positions = run.positions if input_positions is None else input_positions
    by_head = jax.vmap(rope, in_axes=(1, None), out_axes=1)
    query, key = (jax.vmap(by_head)(rows, positions) for rows in (query, key))
    return with_cache(nnx.dot_product_attention)(query, key, value, **options)
