"""The log-probabilities of emitted tokens, kept by position in the text."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._record import record, static
from specjax.ops._checks import static_int
from specjax.ops._dispatch import Implementation
from specjax.ops._indexing import take
from specjax.ops._ranking import top_k


@record
class Logprobs:
    chosen: jax.Array  # float32 [B, capacity]
    top_tokens: jax.Array  # int32 [B, capacity, k]
    top: jax.Array  # float32 [B, capacity, k]
    processed: bool = static()

    @classmethod
    def empty(cls, batch: int, capacity: int, k: int, processed: bool) -> "Logprobs":
        top = jnp.zeros((batch, capacity, k), jnp.float32)
        return cls(jnp.zeros((batch, capacity), jnp.float32), top.astype(jnp.int32), top, processed)

    def write(
        self, position: jax.Array, row: jax.Array, token: jax.Array, implementation: Implementation
    ) -> "Logprobs":
        """Notes `token` [B], chosen from `row` [B, 1, V], at `position` [B] unless that is -1."""
        new = {"chosen": take(row[:, 0], token[:, None])}
        if k := self.top.shape[-1]:
            live = position[:, None] >= 0
            top, tokens = top_k(row, k, live, implementation=implementation)
            new |= {"top": top, "top_tokens": jnp.where(top > -jnp.inf, tokens, -1)}
        old = {name: getattr(self, name) for name in new}
        written: Any = ops.write_kv(old, new, position, implementation=implementation)
        return dataclasses.replace(self, **written)


def read_logprobs(k: Any, processed: bool, vocab_size: int) -> int | None:
    if k is None and processed:
        raise ValueError("processed_logprobs needs logprobs=k, which may be 0")
    return None if k is None else static_int("logprobs", k, 0, vocab_size)
