"""Hash tables of what tends to follow a context, one table for each kind of context."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch

WINDOW = 8  # tokens in a context
SUCCESSORS = 6  # next tokens kept for each context
TOKEN_BITS = 20
_ONE = (1 << (31 - TOKEN_BITS)) - 1  # a probability of 1, in the bits above the token's
_POSITION, _REQUEST = WINDOW, WINDOW + 1  # the other two fields of a context


class Source(NamedTuple):
    recycled: bool  # whether it learns from the target's logits, or from the text itself
    fields: tuple[int, ...]  # its key; 0 is the newest token
    bits: int  # it has 2**bits entries
    rate: float  # the least weight that a new observation gets
    shift: int = 0  # what it learns at a position, it offers so many positions later


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(count))


SOURCES = (
    Source(True, _last(1), 17, 0.15),
    Source(True, (0, _REQUEST), 14, 0.5),
    Source(True, _last(2), 17, 0.3),
    Source(True, _last(3), 16, 0.3),
    Source(True, (0, 2), 15, 0.3),
    # Long contexts recur in a prompt's other samples, and in later turns and epochs.
    Source(True, _last(4), 15, 0.3),
    Source(True, _last(6), 15, 0.3),
    # These leave out the newest token, so they match even after an unseen one.
    Source(True, (1,), 15, 0.15),
    Source(True, (1, 2), 16, 0.3),
    Source(True, (_POSITION, _REQUEST), 10, 0.4),
    Source(True, (_POSITION, _REQUEST), 10, 0.4, shift=1),
    Source(True, (_POSITION, _REQUEST), 10, 0.4, shift=-1),
    Source(False, (1, 2, _REQUEST), 14, 0.4),
    # Suffix matches of no tokens (the request's commonest) up to eight.
    Source(False, (_REQUEST,), 8, 0.03),
    Source(False, (*_last(1), _REQUEST), 15, 0.2),
    Source(False, (*_last(2), _REQUEST), 15, 0.3),
    Source(False, (*_last(3), _REQUEST), 14, 0.4),
    Source(False, (*_last(4), _REQUEST), 15, 0.5),
    Source(False, (*_last(8), _REQUEST), 15, 0.5),
    # The text of every request, which a saved memory therefore holds.
    Source(False, _last(2), 15, 0.1),
)
_SHIFTS = np.array([source.shift for source in SOURCES], np.int32)
_RECYCLED = np.array([source.recycled for source in SOURCES])
_SIZES = np.array([1 << source.bits for source in SOURCES], np.int32)
_RATES = np.array([source.rate for source in SOURCES], np.float32)
_MULTIPLIERS = np.array(
    [
        [
            pow(0x9E3779B1, field + 1, 1 << 32) * (field in source.fields)
            for field in range(WINDOW + 2)
        ]
        for source in SOURCES
    ],
    np.uint32,
)
# An entry is its key, its count, then its successors.
SHAPE = 1, int(_SIZES.sum()), 2 + SUCCESSORS


def shared_tables() -> dict[str, slice]:
    """The entries of the sources that serve every request, under their names in a saved memory."""
    ends = _SIZES.cumsum().tolist()
    return {
        "_".join(["logits" if source.recycled else "text", *map(str, source.fields)]): slice(
            end - (1 << source.bits), end
        )
        for source, end in zip(SOURCES, ends, strict=True)
        if _REQUEST not in source.fields
    }


class Entries(NamedTuple):
    """Each source's table entry for some contexts. A miss has a count of 0."""

    counts: jax.Array  # int32 [..., S]
    tokens: jax.Array  # int32 [..., S, K]
    probs: jax.Array  # float32 [..., S, K], descending


class Observations(NamedTuple):
    """What a pass's nodes tell the sources."""

    followed: jax.Array  # int32 [B, T]: the text's next token, or -1 for a rejected node
    predicted: jax.Array  # int32 [B, T, K]: the target's likeliest tokens
    probs: jax.Array  # float32 [B, T, K], descending; all 0 where it predicted none


def context_keys(
    windows: jax.Array, positions: jax.Array, request: jax.Array, *, learning: bool = False
) -> jax.Array:
    """uint32 [B, T, S], from `windows` [B, T, WINDOW], newest token first, and `request` [B]."""
    request = jnp.broadcast_to(request[:, None], positions.shape)
    fields = jnp.concatenate([windows, positions[..., None], request[..., None]], -1)
    keys = ((fields.astype(jnp.uint32) + 2)[:, :, None] * _MULTIPLIERS[None, None]).sum(
        -1, dtype=jnp.uint32
    )
    if learning:
        keys += (_SHIFTS.astype(np.uint32) * _MULTIPLIERS[:, _POSITION])[None, None]
    keys = (keys ^ keys >> 15) * np.uint32(0x85EBCA6B)
    return keys ^ keys >> 13


def slots_of(table: jax.Array, keys: jax.Array) -> jax.Array:
    """Indices into `table`, which is shared by the batch (`SHAPE`) or has a row a request."""
    first = _SIZES.cumsum(dtype=np.int32) - _SIZES
    slots = first[None, None] + (keys.astype(jnp.int32) & (_SIZES - 1)[None, None])
    return slots if table.shape == SHAPE else slots % table.shape[1]


def look_up(table: jax.Array, keys: jax.Array) -> Entries:
    rows = table.at[_owners(table), slots_of(table, keys)].get(mode="promise_in_bounds")
    rows = jnp.where((rows[..., 0].astype(jnp.uint32) == keys)[..., None], rows, 0)
    packed = rows[..., 2:]
    probs = (packed >> TOKEN_BITS).astype(jnp.float32) / _ONE
    return Entries(rows[..., 1], packed & (1 << TOKEN_BITS) - 1, probs)


def update_entries(
    table: jax.Array, keys: jax.Array, seen: Observations, implementation: Implementation
) -> jax.Array:
    """Mixes what each node tells into the entries for its `keys` [B, T, S].

    Among a request's nodes with one key only the last accepted counts, or else the likeliest
    rejected. Where two requests meet in one entry, `ffi` keeps what both tell and `xla` only one.
    """
    node = jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
    priority = node.size + jnp.where(seen.followed >= 0, node + 1, -node)
    return dispatch(implementation, table, keys, priority, seen, xla=_update_xla, ffi=_update_ffi)


def _update_xla(
    table: jax.Array, keys: jax.Array, priority: jax.Array, seen: Observations
) -> jax.Array:
    recycled, followed = _RECYCLED[None, None, :, None], seen.followed[:, :, None, None]
    certain = (followed >= 0) & (np.arange(SUCCESSORS) == 0)[None, None, None]
    tokens = jnp.where(recycled, seen.predicted[:, :, None], followed).clip(0)
    probs = jnp.where(recycled, seen.probs[:, :, None], certain.astype(jnp.float32))

    old = look_up(table, keys)
    rate = jnp.maximum(1 / (old.counts + 1).astype(jnp.float32), _RATES[None, None])[..., None]
    same = (old.tokens[..., :, None] == tokens[..., None, :]) & (old.probs > 0)[..., None]
    kept = (1 - rate) * old.probs + rate * jnp.where(same, probs[..., None, :], 0).sum(-1)
    added = jnp.where(same.any(-2), 0, rate * probs)
    weights = (jnp.concatenate([kept, added], -1) * _ONE + 0.5).astype(jnp.int32).clip(0, _ONE)
    packed = weights << TOKEN_BITS | jnp.concatenate([old.tokens, tokens], -1)
    packed = jnp.where(weights > 0, packed, 0)
    # Ranking by comparison: XLA's sort is slow on many short rows.
    rank = (packed[..., None, :] > packed[..., :, None]).sum(-1, dtype=jnp.int32)
    place = jax.lax.broadcasted_iota(jnp.int32, (*rank.shape, SUCCESSORS), rank.ndim)
    best = jnp.where(rank[..., None] == place, packed[..., None], 0).max(-2)
    header = jnp.stack([keys.astype(jnp.int32), (old.counts + 1).clip(max=1 << 20)], -1)

    priority = jnp.where(probs[..., 0] > 0, priority[..., None], -1)
    highest = jnp.where(keys[:, None] == keys[:, :, None], priority[:, None], 0).max(2, initial=0)
    slots = jnp.where(priority == highest, slots_of(table, keys), table.shape[1])
    return table.at[_owners(table), slots].set(jnp.concatenate([header, best], -1), mode="drop")


def _update_ffi(
    table: jax.Array, keys: jax.Array, priority: jax.Array, seen: Observations
) -> jax.Array:
    operands: Any = table, keys, slots_of(table, keys), priority, *seen, _RECYCLED, _RATES
    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    return native.call("update_successors", result, *operands, in_place={0: 0})


def _owners(table: jax.Array) -> jax.Array:
    return jnp.arange(len(table), dtype=jnp.int32)[:, None, None]
