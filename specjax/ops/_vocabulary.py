"""Maps from a drafter's reduced vocabulary to the target's.

A direct map holds each draft id's target id; an offset map, like EAGLE-3's `d2t`, what to add.
"""

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._util.checks import Arguments, is_traced, static_int
from specjax._util.indexing import Indices, take


def direct_map(
    offsets: Indices, vocab_size: int, *, implementation: Implementation = None
) -> jax.Array:
    """int32 [D]: `i + offsets[i]`, the target id of each draft id.

    One outside the target's `vocab_size` raises; if traced, it becomes -1, which no round accepts.
    """
    check_implementation(implementation)
    return _target_ids("offsets", offsets, vocab_size, relative=True)


def offset_map(
    direct: Indices, vocab_size: int, *, implementation: Implementation = None
) -> jax.Array:
    """int32 [D]: `direct[i] - i`. The inverse of `direct_map`, and it refuses the same entries."""
    check_implementation(implementation)
    ids = _target_ids("direct", direct, vocab_size, relative=False)
    return ids - jnp.arange(len(ids), dtype=jnp.int32)


def map_tokens(
    tokens: Indices, direct: Indices, *, implementation: Implementation = None
) -> jax.Array:
    """The target ids of draft ids `tokens`, of any shape; -1 for one that `direct` [D] lacks."""
    check_implementation(implementation)
    direct = Arguments().indices("direct", direct, "D")
    rank = jnp.asarray(tokens).ndim if is_traced(tokens) else np.ndim(tokens)  # type: ignore[arg-type]
    tokens = Arguments().indices("tokens", tokens, " ".join(f"T{i}" for i in range(rank)))
    return take(direct, tokens.ravel()).reshape(tokens.shape)


def _target_ids(name: str, table: Indices, vocab_size: int, relative: bool) -> jax.Array:
    vocab_size = static_int("vocab_size", vocab_size, 1)
    entries = Arguments().narrowed(name, table if is_traced(table) else np.asarray(table), "D")
    base = np.arange(len(entries), dtype=np.int32) * np.int32(relative)
    inside = (entries >= -base) & (entries < vocab_size - base)  # the sum could overflow
    if not is_traced(entries) and not inside.all():
        i = int(inside.argmin())
        raise ValueError(
            f"{name} must map into the target's {vocab_size} ids, "
            f"got {int(np.asarray(table)[i]) + int(base[i])} for draft id {i}"
        )
    return jnp.where(inside, entries + base, -1)
