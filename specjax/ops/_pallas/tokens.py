"""The tokens that one round hands to the next."""

import jax

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import launch
from specjax._util.indexing import ints, within


@jax.jit
def pending_tokens(tokens: jax.Array, count: jax.Array) -> jax.Array:
    def pending_tokens(b: jax.Array, tokens: Ref, count: Ref, pending: Ref) -> None:
        pending[b] = lanes.read(tokens.at[b], count[b] - 1)

    return launch(pending_tokens, len(count), (tokens, count), (ints(len(count)),))[0]


@jax.jit
def shift_tokens(tokens: jax.Array, count: jax.Array, last: jax.Array) -> jax.Array:
    def shift_tokens(b: jax.Array, tokens: Ref, count: Ref, last: Ref, shifted: Ref) -> None:
        row, result, (size,) = tokens.at[b], shifted.at[b], tokens.shape[1:]
        end = count[b] - 1
        end = lanes.where(within(end, size), end, -1)
        lanes.copy(result, 0, row, 1, end)
        lanes.when(end >= 0, lambda: lanes.write(result, end, last[b]))
        lanes.copy(result, end + 1, row, end + 1, size - end - 1)

    return launch(shift_tokens, len(count), (tokens, count, last), (ints(*tokens.shape),))[0]
