"""Calls any target, and checks that it keeps to the protocol."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjax._capabilities import TargetCapabilities
from specjax._protocols import Block, Output, Target, text_at
from specjax._util.checks import INT32, Arguments, static_int
from specjax._util.control_flow import order_after
from specjax._util.devices import on_cpu
from specjax._util.records import rebuild, record

# A chunk's most tokens for one request, and over the batch, which bounds the memory of its logits.
# A GPU's matmuls need a few hundred tokens before arithmetic takes longer than reading the weights.
_CPU_CHUNK = 128, 512
_ACCELERATOR_CHUNK = 512, 1024
_NARROWEST_CHUNK = 16
_ISOLATED_CHUNK = 32


def check_pytree(
    name: str, value: Any, methods: tuple[str, ...], settings: tuple[str, ...], hint: str = ""
) -> None:
    """Raises unless `value` has the protocol's methods and can be an argument of `jit`."""
    kind = type(value).__name__
    if isinstance(value, type):
        raise TypeError(f"{name} must be an instance, got the class {value.__name__}")
    if missing := [method for method in methods if not callable(getattr(value, method, None))]:
        raise TypeError(
            f"{name} must have the methods {', '.join(methods)}; {kind} lacks {missing[0]}{hint}"
        )
    if jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"{name} must be a pytree, and {kind} is not: make it a NamedTuple, an nnx.Module or a"
            " dataclass under jax.tree_util.register_dataclass"
        )
    fields = {
        path[0].name for path, _ in jax.tree.leaves_with_path(value) if hasattr(path[0], "name")
    }
    if traced := sorted(fields.intersection(settings)):
        raise TypeError(
            f"{kind}.{traced[0]} must be static, but is a leaf of the pytree: make it a class "
            "attribute, a property, or a dataclass field with metadata={'static': True}"
        )


def require_target(name: str, target: Any) -> None:
    settings = TargetCapabilities.static_names()
    hint = ". To wrap a model, use specjax.models.from_linen, from_nnx or from_function"
    check_pytree(name, target, ("init_cache", "forward", "commit"), settings, hint)


def limit(target: Target, name: str) -> int:
    """`max_context` or `max_block`; for a target that states none, the largest int32."""
    stated = getattr(TargetCapabilities(target), name)
    return INT32.max if stated is None else static_int(f"the target's {name}", stated, 1)


def chunk_width(target: Target, batch: int, capacity: int, isolated: bool) -> int:
    """How many tokens of each prompt one pass of chunked prefill runs.

    What a drafter learns can depend on where a prompt is cut, so for `isolated` requests the width
    does not depend on the batch.
    """
    widest, tokens = _CPU_CHUNK if on_cpu() else _ACCELERATOR_CHUNK
    width = _ISOLATED_CHUNK if isolated else max(_NARROWEST_CHUNK, tokens // batch)
    return min(width, widest, capacity, limit(target, "max_block"))


def is_paged(target: Target) -> bool:
    return TargetCapabilities(target).reserve is not None


def can_copy_rows(target: Target) -> bool:
    return _is_built_in(target) and TargetCapabilities(target)._separable_rows


def has_kv_caches(target: Target) -> bool:
    return _is_built_in(target) and TargetCapabilities(target)._has_kv_caches


def _is_built_in(target: Target) -> bool:
    """A user's wrapper may forward a model's capabilities, but has its own `forward`."""
    return getattr(target.forward, "__module__", "").startswith("specjax.")


def reserve(target: Any, cache: Any, slots: jax.Array) -> tuple[Any, jax.Array]:
    """`target.reserve`, with its result checked. Without pages, every slot is there already."""
    if not is_paged(target):
        return cache, jnp.ones(slots.shape, bool)
    result = rebuild(target).reserve(cache, slots)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("a target's reserve must return (cache, granted)")
    return result[0], Arguments(B=len(slots)).flags("reserve's granted", result[1], "B")


def vocab_size(target: Target) -> int:
    stated = TargetCapabilities(target).vocab_size
    if stated is not None:
        return static_int("the target's vocab_size", stated, 1)
    return _one_pass.eval_shape(target).shape[-1]


@jax.jit
def _one_pass(target: Target) -> jax.Array:
    zero = jnp.zeros(1, jnp.int32)
    return forward(target, target.init_cache(1, 2), chain(zero[:, None], zero, zero + 1))[0].logits


def chain(tokens: jax.Array, start: jax.Array, count: jax.Array) -> Block:
    """A block whose first `count` nodes follow one another."""
    node = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    valid = node < count[:, None]
    before = jnp.tri(node.size, dtype=bool)[None] & valid[..., None]
    return Block(
        jnp.where(valid, tokens, 0),
        start,
        start[:, None] + jnp.where(valid, node, 0),
        jnp.where(valid, node - 1, -1),
        valid,
        before | jnp.eye(node.size, dtype=bool)[None],
    )


def forward(target: Target, cache: Any, block: Block) -> tuple[Output, Any]:
    """`target.forward`, with its result checked."""
    result = rebuild(target).forward(cache, block)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Output)):
        raise TypeError("a target's forward must return (specjax.Output(logits), cache)")
    logits, allowed = result[0].logits, [block.tokens.shape]
    if block.scored is not None:
        allowed.append(block.scored.shape)
    stated = TargetCapabilities(target).vocab_size
    if logits.ndim != 3 or logits.shape[:2] not in allowed or stated not in (None, logits.shape[2]):
        batch, nodes = block.tokens.shape
        raise ValueError(
            f"a target's logits must have shape [B={batch}, T={nodes}, V={stated or 'any'}], "
            f"got {list(logits.shape)}"
        )
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise TypeError(f"a target's logits must hold floats, got {logits.dtype}")
    if block.taps:
        _check_features(target, result[0].features, block)
    return result


def commit(target: Target, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
    return rebuild(target).commit(cache, block, path, count)


def _check_features(target: Target, features: Any, block: Block) -> None:
    if features is None:
        raise TypeError(
            f"the drafter reads the hidden states {block.taps}, but {type(target).__name__} returns"
            " no features: a target must answer Block.taps with Output.features"
        )
    (batch, nodes), shape = block.tokens.shape, list(getattr(features, "shape", ()))
    if shape[:-1] != [batch, nodes, len(block.taps)]:
        raise ValueError(
            f"a target's features must have shape [B={batch}, T={nodes}, taps={len(block.taps)},"
            f" H], got {shape}"
        )


def forward_at(
    target: Target, cache: Any, block: Block, nodes: jax.Array
) -> tuple[jax.Array, Output, Any]:
    """Runs the block for the logits [B, R, V] at `nodes` [B, R] alone; -1 reads node 0."""
    nodes = nodes.clip(0, block.tokens.shape[1] - 1)
    if nodes.shape[1] < block.tokens.shape[1]:
        block = dataclasses.replace(block, scored=nodes)
    output, cache = forward(target, cache, block)
    whole = output.logits.shape[1] == block.tokens.shape[1]
    return logits_at(output.logits, nodes) if whole else output.logits, output, cache


def whole_path(chain: Block) -> jax.Array:
    return jnp.where(chain.valid, chain.depths, -1)


@record
class Chunk:
    """One pass of `feed_text`."""

    block: Block
    count: jax.Array  # int32 [B], its valid nodes
    output: Output  # with logits of None, unless `all_logits` was asked for
    last_logits: jax.Array  # [B, 1, V], after the last valid node


def feed_text(
    target: Target,
    cache: Any,
    text: jax.Array,
    start: jax.Array,
    end: jax.Array,
    width: int,
    on_chunk: Callable[[Any, Chunk], Any] = lambda carry, _: carry,
    carry: Any = None,
    *,
    taps: tuple[int, ...] = (),
    all_logits: bool = False,
    commit_end: jax.Array | None = None,
    chunks: int | None = None,
) -> tuple[Any, Any]:
    """Runs and commits `text[b, start[b]:end[b]]` in chunks. Returns the cache and the carry.

    Args:
        on_chunk: `carry = on_chunk(carry, chunk)` follows each pass.
        commit_end: tokens from here on are run but not committed. By default `end`.
        chunks: how many passes are enough, if that is known. It fixes the loop's length.
    """
    commit_end = end if commit_end is None else commit_end

    def run(loop: tuple[jax.Array, Any, Any]) -> tuple[jax.Array, Any, Any]:
        position, cache, carry = loop
        first, count = jnp.minimum(position, commit_end), (end - position).clip(0, width)
        block = dataclasses.replace(chain(text_at(text, first, width), first, count), taps=taps)
        if all_logits:
            output, cache = forward(target, cache, block)
            logits = logits_at(output.logits, count[:, None] - 1)
        else:
            logits, output, cache = forward_at(target, cache, block, count[:, None] - 1)
            output = dataclasses.replace(output, logits=None)  # type: ignore[arg-type]
        path = order_after(logits, whole_path(block))
        cache = commit(target, cache, block, path, jnp.minimum(count, commit_end - first))
        return position + count, cache, on_chunk(carry, Chunk(block, count, output, logits))

    if chunks is not None:
        return jax.lax.fori_loop(0, chunks, lambda _, loop: run(loop), (start, cache, carry))[1:]
    return jax.lax.while_loop(lambda loop: (loop[0] < end).any(), run, (start, cache, carry))[1:]


def logits_at(logits: jax.Array, nodes: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, nodes.clip(0)[..., None], axis=1, mode="clip")
