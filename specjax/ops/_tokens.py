"""The tokens that one round hands to the next."""

import jax
import jax.numpy as jnp

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch
from specjax._util.checks import Arguments
from specjax._util.indexing import Indices, ints, take
from specjax._util.value_checks import check_values
from specjax.ops._pallas import tokens as kernels


def pending_tokens(
    tokens: Indices, count: Indices, *, implementation: Implementation = None
) -> jax.Array:
    """Each request's last emitted token, int32 [B]: the root of its next tree.

    A request that emitted nothing gets -1, which is no id to give a model: keep its old token.

    Args:
        tokens: integers [B, A].
        count: integers [B], from 0 to A.
    """
    arguments = Arguments()
    tokens = arguments.indices("tokens", tokens, "B A")
    checked_count = arguments.indices("count", count, "B")
    check_values("count", count, 0, tokens.shape[1])
    return last_tokens(implementation, tokens, checked_count)


def shift_tokens(
    tokens: Indices, count: Indices, last: Indices, *, implementation: Implementation = None
) -> jax.Array:
    """Drops each request's first token and appends `last`, giving int32 [B, T].

    A draft head reads each hidden state with the token that *follows* it; this makes that input.
    Entries from `count` on are unchanged, and so is a row whose traced count is out of range.

    Args:
        tokens: integers [B, T].
        count: integers [B], from 0 to T: how many tokens each row holds.
        last: integers [B].
    """
    arguments = Arguments()
    tokens = arguments.indices("tokens", tokens, "B T")
    checked_count = arguments.indices("count", count, "B")
    last = arguments.indices("last", last, "B")
    check_values("count", count, 0, tokens.shape[1])
    return dispatch(
        implementation,
        tokens,
        checked_count,
        last,
        xla=_shift_xla,
        ffi=_shift_ffi,
        pallas=kernels.shift_tokens,
    )


def last_tokens(implementation: Implementation, tokens: jax.Array, count: jax.Array) -> jax.Array:
    """`pending_tokens` for arguments that have been checked."""
    return dispatch(
        implementation, tokens, count, xla=_last_xla, ffi=_last_ffi, pallas=kernels.pending_tokens
    )


@jax.jit
def _last_xla(tokens: jax.Array, count: jax.Array) -> jax.Array:
    return take(tokens, count[:, None] - 1)[:, 0]


def _last_ffi(tokens: jax.Array, count: jax.Array) -> jax.Array:
    return native.call("pending_tokens", ints(len(tokens)), tokens, count)


@jax.jit
def _shift_xla(tokens: jax.Array, count: jax.Array, last: jax.Array) -> jax.Array:
    column = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    count = jnp.where(count <= tokens.shape[1], count, 0)[:, None]
    shifted = jnp.where(column + 1 == count, last[:, None], jnp.roll(tokens, -1, axis=1))
    return jnp.where(column < count, shifted, tokens)


def _shift_ffi(tokens: jax.Array, count: jax.Array, last: jax.Array) -> jax.Array:
    return native.call("shift_tokens", ints(*tokens.shape), tokens, count, last)
