"""A Pallas kernel for the argmax of each token's logits."""

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch, padded
from specjax._util.checks import INT32
from specjax._util.indexing import ints

# Each thread has 16 loads in flight, and its share of the state still fits in registers.
_CHUNK = 16 * LANES
_NOTHING, _FINITE, _NAN = range(3)

Best = tuple[jax.Array, jax.Array, jax.Array]


def best_token(row: Ref) -> jax.Array:
    """The lowest id of the largest logit; -1 if there is a NaN, or no finite logit."""
    (size,) = row.shape
    chunk = min(max(size // LANES, 1) * LANES, _CHUNK)

    def compare(step: jax.Array, best: Best) -> Best:
        values, starts, found = best
        if size < LANES:
            start, logits = step, lanes.load(row, -jnp.inf)
        else:
            start = jnp.minimum(step * chunk, size - chunk)  # the last chunk overlaps, to fit
            logits = lanes.load_window(row, start, chunk).astype(jnp.float32)
        is_finite = (logits > -jnp.inf) & (logits < jnp.inf)
        kind = lanes.where(logits == logits, lanes.where(is_finite, _FINITE, _NOTHING), _NAN)
        better = logits > values
        return (
            lanes.where(better, logits, values),
            lanes.where(better, start, starts),
            jnp.maximum(found, kind),
        )

    start = lanes.full(chunk, -jnp.inf), lanes.full(chunk, 0), lanes.full(chunk, _NOTHING)
    values, starts, found = lanes.loop(-(-size // chunk), compare, start)
    token = lanes.where(values == values.max(), starts + lanes.iota(chunk), INT32.max).min()
    return lanes.where(found.max() == _FINITE, token, -1)


@jax.jit
def argmax(logits: jax.Array, live: jax.Array) -> jax.Array:
    def argmax(row: jax.Array, logits: Ref, live: Ref, tokens: Ref) -> None:
        is_live = lanes.read(live, row) != 0
        tokens[row] = jax.lax.cond(
            is_live, lambda: best_token(logits.at[row]), lambda: jnp.int32(-1)
        )

    if logits.shape[1] < LANES:
        logits = padded(logits, -jnp.inf)
    return launch(argmax, len(live), (logits, live), (ints(len(live)),))[0]
