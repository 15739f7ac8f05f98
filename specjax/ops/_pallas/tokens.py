"""The tokens that one round hands to the next."""

import jax

from specjax.ops._indexing import ints, within
from specjax.ops._pallas import lanes
from specjax.ops._pallas.lanes import Ref
from specjax.ops._pallas.launch import launch


@jax.jit
def pending_tokens(tokens: jax.Array, count: jax.Array) -> jax.Array:
    def pending_tokens(b: jax.Array, tokens: Ref, count: Ref, pending: Ref) -> None:
        pending[b] = lanes.read(tokens.at[b], count[b] - 1)

    return launch(pending_tokens, len(count), (tokens, count), (ints(len(count)),))[0]


@jax.jit
def shift_tokens(tokens: jax.Array, count: jax.Array, last: jax.Array) -> jax.Array:
    def shift_tokens(b: jax.Array, tokens: Ref, count: Ref, last: Ref, shifted: Ref) -> None:
        end = count[b] - 1

        def shift() -> None:
            lanes.copy(shifted.at[b], 0, tokens.at[b], 1, end)
            shifted[b, end] = last[b]

        lanes.when(within(end, tokens.shape[1]), shift)

    # The output starts as a copy, so the kernel never reads what it has written.
    return launch(shift_tokens, len(count), (tokens, count, last), (tokens,))[0]
