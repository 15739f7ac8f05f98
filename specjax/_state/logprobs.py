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

    def blank_entries(self) -> dict[str, jax.Array]:
        """Like the `logprob_entries` of one token for each request."""
        names = ("chosen", "top", "top_tokens") if self.top.shape[-1] else ("chosen",)
        return {name: jnp.zeros_like(getattr(self, name)[:, :1]) for name in names}

    def write(
        self, start: jax.Array, entries: dict[str, jax.Array], implementation: Implementation
    ) -> "Logprobs":
        """Notes `logprob_entries` from position `start` [B] on."""
        old = {name: getattr(self, name) for name in entries}
        written: Any = ops.write_kv(old, entries, start, implementation=implementation)
        return dataclasses.replace(self, **written)


def logprob_entries(
    scores: jax.Array, tokens: jax.Array, k: int, implementation: Implementation
) -> dict[str, jax.Array]:
    """The fields of `Logprobs` for `tokens` [B, R], which were chosen from `scores` [B, R, V].

    A token of -1 lies past the text's end, where what is noted is never read.
    """
    entries = {"chosen": take(scores, tokens[..., None])[..., 0]}
    if k:
        top, best = top_k(scores, k, tokens >= 0, implementation=implementation)
        entries |= {"top": top, "top_tokens": jnp.where(top > -jnp.inf, best, -1)}
    return entries


def parse_logprobs(k: Any, processed: bool, vocab_size: int) -> int | None:
    if k is None and processed:
        raise ValueError("processed_logprobs needs logprobs=k, which may be 0")
    return None if k is None else static_int("logprobs", k, 0, vocab_size)
