"""What every adapter holds: a function, its weights, and what the caller said of the model."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np

from specjax._record import record, static
from specjax.models._fingerprint import Function
from specjax.ops._checks import static_int


@record
class Wrapped:
    weights: Any
    apply: Function = static()
    max_context: int | None = static()
    eos_token_ids: tuple[int, ...] = static()

    @classmethod
    def of(
        cls,
        apply: Callable[..., Any],
        weights: Any,
        max_context: int | None,
        eos_token_ids: int | Iterable[int],
    ) -> Self:
        for path, leaf in jax.tree.leaves_with_path(weights):
            if not isinstance(leaf, jax.Array | np.ndarray | np.number | int | float):
                raise TypeError(
                    "the weights must be a pytree of arrays, but hold "
                    f"{type(leaf).__name__} at {jax.tree_util.keystr(path) or 'the top'}"
                )
        if max_context is not None:
            max_context = static_int("max_context", max_context, 1)
        ids: Any = eos_token_ids if isinstance(eos_token_ids, Iterable) else [eos_token_ids]
        try:
            ids = tuple(map(operator.index, ids))
        except TypeError:
            raise TypeError(f"eos_token_ids must hold integers, got {eos_token_ids!r}") from None
        return cls(weights, Function(apply), max_context, ids)

    def logits(self, tokens: jax.Array, *rest: jax.Array) -> jax.Array:
        logits = self.apply(self.weights, tokens, *rest)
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
