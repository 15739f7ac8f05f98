"""What every adapter holds: a function, its weights, and what the caller said of the model."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from specjax._util.checks import static_int
from specjax._util.records import record, static
from specjax.models._adapters.fingerprint import Function


@record
class Wrapped:
    weights: Any
    apply: Function = static()
    max_context: int | None = static()
    eos_token_ids: tuple[int, ...] = static()
    _reported_as = "The model"  # what `check_target` calls it, since this class is private

    @classmethod
    def of(
        cls,
        apply: Callable[..., Any],
        weights: Any,
        max_context: int | None,
        eos_token_ids: int | Iterable[int],
    ) -> Self:
        if max_context is not None:
            max_context = static_int("max_context", max_context, 1)
        ids: Any = eos_token_ids if isinstance(eos_token_ids, Iterable) else [eos_token_ids]
        try:
            ids = tuple(map(operator.index, ids))
        except TypeError:
            raise TypeError(f"eos_token_ids must hold integers, got {eos_token_ids!r}") from None
        return cls(_on_device(weights), Function(apply), max_context, ids)

    def logits(self, tokens: jax.Array, *positions: jax.Array) -> jax.Array:
        try:
            logits = self.apply(self.weights, tokens, *positions)
        except Exception as error:
            error.add_note(
                f"specjax called the model with tokens {list(tokens.shape)}"
                f"{' and their positions' if positions else ''}. If it needs other arguments, such "
                "as train=False, pass them in a function of your own, or with method=. If that is "
                "too many tokens, give max_context=."
            )
            raise
        if not isinstance(logits, jax.Array):
            raise TypeError(
                f"the model must return its logits alone, got {type(logits).__name__}: "
                "pick them out in a function of your own, or with method="
            )
        if logits.ndim != 3 or logits.shape[:2] != tokens.shape:
            raise ValueError(
                f"the model must return logits [B, T, V] for tokens {list(tokens.shape)}, "
                f"got {list(logits.shape)}"
            )
        return logits


def _on_device(weights: Any) -> Any:
    """Moves NumPy weights to the device once. An NNX module is kept as it is, not copied."""
    for path, leaf in jax.tree.leaves_with_path(weights):
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | int | float):
            raise TypeError(
                "the weights must be a pytree of arrays, but hold "
                f"{type(leaf).__name__} at {jax.tree_util.keystr(path) or 'the top'}"
            )
    return jax.tree.map(
        lambda part: jax.device_put(part) if isinstance(part, np.ndarray) else part,
        weights,
        is_leaf=lambda part: isinstance(part, nnx.Module),
    )
