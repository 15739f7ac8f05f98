"""A logits processor of the user's own, and what it is shown."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._util.indexing import take
from specjax._util.records import rebuild, record


@record
class History:
    """One request's text so far, as plain decoding would have it. A `logits_processor` gets one.

    Attributes:
        tokens: int32 [capacity], prompt and output, then -1.
        length: int32 [], how many.
        prompt_length: int32 [], how many of those are the prompt's.
    """

    tokens: jax.Array
    length: jax.Array
    prompt_length: jax.Array

    def last(self, count: int) -> jax.Array:
        """int32 [count]: the newest tokens, oldest first; -1 before the text begins."""
        return take(self.tokens, self.length - count + jnp.arange(count, dtype=jnp.int32))


def parse_processor(processor: Any) -> Any:
    """The processor as a pytree of arrays, or None."""
    if processor is None:
        return None
    if not callable(processor) or isinstance(processor, type):
        raise TypeError(
            f"logits_processor must be a function of (logits, history), got {processor!r:.80}."
            " To apply several, call them in turn from one"
        )
    if jax.tree_util.all_leaves([processor]):
        # `jit` would know such an object by its id, and go on using its attributes' first values.
        kind = type(processor)
        mutable = inspect.isfunction(kind.__call__) and getattr(processor, "__dict__", None)
        if kind.__hash__ is None or (mutable and kind.__hash__ is object.__hash__):
            raise TypeError(
                f"logits_processor must be a function or a pytree, and {kind.__name__} is neither:"
                " make it a NamedTuple or an nnx.Module"
            )
        return jax.tree_util.Partial(processor)
    for path, leaf in jax.tree.leaves_with_path(processor):
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | int | float):
            raise TypeError(
                f"logits_processor{jax.tree_util.keystr(path)} must be an array or be static, got"
                f" {type(leaf).__name__}"
            )
    return rebuild(processor)


def apply_processor(
    processor: Any,
    logits: jax.Array,
    *,
    text: jax.Array,
    prompt_lengths: jax.Array,
    path: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """Processes float32 `logits` [B, R, V] that follow the committed `text` [B, C] and a path.

    Args:
        path: int32 [B, R, T], the block's tokens, with -1 for all but each node and its ancestors.
        positions: int32 [B, T], the block's.
    """

    def at_node(
        logits: jax.Array, path: jax.Array, text: jax.Array, prompt_length: Any, positions: Any
    ) -> jax.Array:
        tokens = text.at[jnp.where(path >= 0, positions, len(text))].set(path, mode="drop")
        length = jnp.where(path >= 0, positions + 1, 0).max()
        processed = rebuild(processor)(logits, History(tokens, length, prompt_length))
        if getattr(processed, "shape", None) != logits.shape:
            got = list(processed.shape) if hasattr(processed, "shape") else type(processed).__name__
            raise ValueError(f"logits_processor must return logits [V={len(logits)}], got {got}")
        if not jnp.issubdtype(processed.dtype, jnp.floating):
            raise TypeError(f"logits_processor must return floats, got {processed.dtype}")
        return processed.astype(jnp.float32)

    for_request = jax.vmap(at_node, (0, 0, None, None, None))
    return jax.vmap(for_request)(logits, path, text, prompt_lengths, positions)
