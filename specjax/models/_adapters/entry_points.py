"""The public adapters for functions, Linen modules and NNX modules."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from specjax import ops
from specjax._protocols import Block, Output, Target
from specjax._state.cost import Cost
from specjax._util.records import record
from specjax.models._adapters.cached import CachedModel
from specjax.models._adapters.flax_layers import cache_nnx_attention
from specjax.models._adapters.wrapped import Wrapped

Method = str | Callable[..., jax.Array] | None


def from_function(
    apply: Callable[..., Any],
    params: Any,
    *,
    cache: bool = False,
    max_context: int | None = None,
    eos_token_ids: int | Iterable[int] = (),
) -> Target:
    """A target from `apply(params, tokens)`, which gives logits [B, T, V] and is causal.

    Wrapping is cheap and compiles nothing new, so to change the weights, wrap again.

    Args:
        params: a pytree of arrays. An array that `apply` closes over is compiled in.
        cache: if false, each pass reruns the whole text, and drafts are chains. If true, the call
            is `apply(params, tokens, positions)`, both int32 [B, T], drafts are trees, and
            attention gains a cache: that of Linen's own layers, and any under `with_cache`.
        max_context: how many positions the model has. Give it if they index a table.
        eos_token_ids: the default for `generate`.
    """
    if not callable(apply):
        raise TypeError(f"apply must be a function, got {type(apply).__name__}")
    kind = _target_class(cache, functools.partial(apply, params))
    return kind.of(apply, params, max_context, eos_token_ids)


def from_linen(
    module: linen.Module,
    variables: Mapping[str, Any],
    *,
    method: Method = None,
    cache: bool = False,
    max_context: int | None = None,
    eos_token_ids: int | Iterable[int] = (),
) -> Target:
    """A target from a Linen module that maps tokens to logits. See `from_function` for the rest.

    Args:
        variables: what `module.init` returns: `{"params": ...}` and any other collections.
        method: in place of `__call__`, a method's name or a function `(module, tokens)`; with
            `cache=True`, `(module, tokens, positions)`.
    """
    if not isinstance(module, linen.Module):
        raise TypeError(f"module must be an instance of flax.linen.Module, got {module!r:.80}")
    if not isinstance(variables, Mapping) or (variables and "params" not in variables):
        got = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise ValueError(f'variables must be a mapping like {{"params": params}}, got {got}')
    kind = _target_class(cache, _bind(module, method))
    apply = functools.partial(module.apply, method=method)
    return kind.of(apply, variables, max_context, eos_token_ids)


def from_nnx(
    module: nnx.Module,
    *,
    method: Method = None,
    cache: bool = False,
    max_context: int | None = None,
    eos_token_ids: int | Iterable[int] = (),
) -> Target:
    """A target from an NNX module that maps tokens to logits. See `from_function` for the rest.

    The target holds the module itself, and so follows an update in place. It runs a copy, in
    evaluation mode. With `cache=True`, each `nnx.MultiHeadAttention` of the copy gains a cache.

    Args:
        method: as for `from_linen`.
    """
    if not isinstance(module, nnx.Module):
        raise TypeError(f"module must be an instance of flax.nnx.Module, got {module!r:.80}")
    kind = _target_class(cache, _bind(module, method))
    return kind.of(functools.partial(_call_nnx, method), module, max_context, eos_token_ids)


def _call_nnx(method: Method, module: nnx.Module, *inputs: jax.Array) -> jax.Array:
    module = nnx.clone(module)
    module.eval()
    cache_nnx_attention(module)
    return _bind(module, method)(*inputs)


def _bind(module: Any, method: Method) -> Callable[..., jax.Array]:
    if callable(method):
        return functools.partial(method, module)
    name = "__call__" if method is None else method
    if not (isinstance(name, str) and callable(getattr(module, name, None))):
        raise ValueError(
            f"method must be a function or a method of {type(module).__name__}, got {name!r}"
        )
    return getattr(module, name)


def _target_class(cache: bool, call: Callable[..., Any]) -> "type[CachedModel | UncachedModel]":
    """The class of target for a `call` whose first argument is the tokens."""
    if not isinstance(cache, bool):
        raise TypeError(f"cache must be True or False, got {type(cache).__name__}")
    if not cache:
        return UncachedModel
    # Positions that land in an `attention_mask=None` would raise nothing, and be lost.
    for second in list(inspect.signature(call).parameters.values())[1:2]:
        optional = (
            second.kind is second.POSITIONAL_OR_KEYWORD and second.default is not second.empty
        )
        if optional and "pos" not in second.name:
            raise TypeError(
                f"with cache=True the argument after the tokens is their positions, but the model "
                f"takes {second.name} there. Give it positions, or a function that passes them by "
                "name, such as method=lambda model, tokens, at: model(tokens, positions=at)"
            )
    return CachedModel


@record
class UncachedModel(Wrapped):
    """Its cache is the text, all of which every pass runs."""

    chains_only = True
    # A pass costs the same however many nodes it has.
    skips_padding = True
    _ignores_scored = True
    cost = Cost((1, 2), (1.0, 1.0))

    def init_cache(self, batch: int, slots: int) -> jax.Array:
        return jnp.zeros((batch, min(slots, self.max_context or slots)), jnp.int32)

    def forward(self, cache: jax.Array, block: Block) -> tuple[Output, jax.Array]:
        text = ops.write_kv(cache, block.tokens, block.start)
        # Clear stale tokens: one that gives NaN would reach earlier ones despite the mask.
        end = block.start + block.valid.sum(1, dtype=jnp.int32)
        text = jnp.where(jnp.arange(text.shape[1])[None] < end[:, None], text, 0)
        logits = jnp.take_along_axis(self.logits(text), block.positions[..., None], 1, mode="clip")
        return Output(logits), text

    def commit(
        self, cache: jax.Array, block: Block, path: jax.Array, count: jax.Array
    ) -> jax.Array:
        return cache  # the accepted part of a chain is already in place
