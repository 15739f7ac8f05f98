"""The log-probabilities of emitted tokens, kept by position in the text."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.dispatch import Implementation
from specjax._sampling.ranking import top_k
from specjax._util.checks import static_int
from specjax._util.indexing import take
from specjax._util.records import record, static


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
        self, start: jax.Array, rows: jax.Array, tokens: jax.Array, implementation: Implementation
    ) -> "Logprobs":
        """Notes `tokens` [B, R], chosen from `rows` [B, R, V], from position `start` [B] on.

        A token of -1 lies past the text's end, where what is noted is never read.
        """
        new = {"chosen": take(rows, tokens[..., None])[..., 0]}
        if k := self.top.shape[-1]:
            top, best = top_k(rows, k, tokens >= 0, implementation=implementation)
            new |= {"top": top, "top_tokens": jnp.where(top > -jnp.inf, best, -1)}
        old = {name: getattr(self, name) for name in new}
        written: Any = ops.write_kv(old, new, start, implementation=implementation)
        return dataclasses.replace(self, **written)


def parse_logprobs(k: Any, processed: bool, vocab_size: int) -> int | None:
    if k is None and processed:
        raise ValueError("processed_logprobs needs logprobs=k, which may be 0")
    return None if k is None else static_int("logprobs", k, 0, vocab_size)
