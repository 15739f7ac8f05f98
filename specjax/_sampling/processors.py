"""Logits processors: bias, penalties and EOS bans. Each node's history includes its ancestors."""

from typing import Any

import jax
import jax.numpy as jnp

from specjax._sampling.options import Sampling
from specjax._util.checks import Arguments


def process(
    logits: jax.Array,
    sampling: Sampling,
    *,
    text: jax.Array,
    prompt_lengths: jax.Array,
    drafts: jax.Array,
    eos_token_ids: jax.Array,
) -> jax.Array:
    """Processes float32 `logits` [B, R, V] that follow `text` [B, C] then `drafts` [B, R, T].

    `text`, `drafts` and `eos_token_ids` ([E] or [B, E]) are padded with -1.
    """
    if sampling.logit_bias is not None:
        logits = logits + sampling.logit_bias[:, None]
    in_output = jnp.arange(text.shape[1])[None] >= prompt_lengths[:, None]
    output = jnp.where(in_output, text, -1)
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty

    def apply_penalties() -> jax.Array:
        vocab_size = logits.shape[-1]
        repetition, presence, frequency = (penalty[:, None, None] for penalty in penalties)
        times = _counts(output[:, None], vocab_size) + _counts(drafts, vocab_size)
        seen = (times + _counts(text[:, None], vocab_size)) > 0
        penalized = jnp.where(logits > 0, logits / repetition, logits * repetition)
        return jnp.where(seen, penalized, logits) - frequency * times - presence * (times > 0)

    any_penalty = (penalties[0] != 1) | (penalties[1] != 0) | (penalties[2] != 0)
    logits = jax.lax.cond(any_penalty.any(), apply_penalties, lambda: logits)

    emitted = (output >= 0).sum(-1)[:, None] + (drafts >= 0).sum(-1)
    too_early = emitted < sampling.min_new_tokens[:, None]
    banned = jnp.where(too_early[..., None], jnp.atleast_2d(eos_token_ids)[:, None], -1)
    return _at(logits, banned).set(-jnp.inf, mode="drop", wrap_negative_indices=False)


def parse_bitmask(bitmask: Any, shape: str, vocab_size: int, **sizes: int) -> jax.Array:
    if getattr(bitmask, "dtype", None) not in (jnp.int32, jnp.uint32):
        raise TypeError(f"bitmask must be an int32 array, got {getattr(bitmask, 'dtype', bitmask)}")
    Arguments(W=-(-vocab_size // 32), **sizes).shape("bitmask", bitmask.shape, shape)
    return jnp.asarray(bitmask).view(jnp.int32)


def unpack_bitmask(bitmask: jax.Array, vocab_size: int) -> jax.Array:
    """bool [B, R, V] from XGrammar's int32 [B, R, ceil(V / 32)]."""
    bits = bitmask[..., None] >> jnp.arange(32, dtype=jnp.int32)[None, None, None] & 1
    return bits.reshape(*bitmask.shape[:2], -1)[..., :vocab_size] == 1


def _counts(tokens: jax.Array, vocab_size: int) -> jax.Array:
    zeros = jnp.zeros((*tokens.shape[:2], vocab_size), jnp.float32)
    return _at(zeros, tokens).add(1, mode="drop", wrap_negative_indices=False)


def _at(rows: jax.Array, tokens: jax.Array) -> Any:
    request, row, _ = jnp.indices(tokens.shape, jnp.int32, sparse=True)
    return rows.at[request, row, tokens]
