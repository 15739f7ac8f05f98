"""A Pallas kernel for top-k, and the ranking of a row that it shares with the draw's kernel.

One pass notes the largest logit of each chunk of a row. From then on, finding the next best token
reads a single chunk.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch
from specjax._util.checks import INT32
from specjax._util.indexing import ints

_MAX_CHUNK = 16 * LANES
# Logits are compared as sort keys: int32 in the same order, with room below -inf and above +inf.
INF_KEY = 0x7F800000
NEG_INF_KEY = ~INF_KEY
NO_KEY, NAN_KEY = int(INT32.min), int(INT32.max)


def to_keys(logits: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(lanes.where(logits == 0, 0.0, logits), jnp.int32)
    return lanes.where(logits == logits, _flip_if_negative(bits), NAN_KEY)


def to_logits(keys: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(_flip_if_negative(keys), jnp.float32)


def _flip_if_negative(bits: jax.Array) -> jax.Array:
    return bits ^ (bits >> 31 & np.int32(INT32.max))


class Ranked(NamedTuple):
    """A token, or a vector of them. A larger key ranks first, and of equal keys the lower id."""

    key: Any
    id: Any

    def precedes(self, other: "Ranked") -> jax.Array:
        return (self.key > other.key) | ((self.key == other.key) & (self.id < other.id))


class Row(NamedTuple):
    """One node's logits, at least `LANES` of them, which a program reads a chunk at a time."""

    size: int
    load: Callable[[jax.Array, int], jax.Array]  # float32 logits, from a first id and a length

    @property
    def chunk_size(self) -> int:
        return min(self.size // LANES * LANES, _MAX_CHUNK)

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_size)

    def chunk(self, index: jax.Array) -> Ranked:
        """The last chunk starts early, to fit. The tokens that it repeats get `NO_KEY`."""
        first = index * self.chunk_size
        start = jnp.minimum(first, self.size - self.chunk_size)
        ids, keys = lanes.iota(self.chunk_size) + start, to_keys(self.load(start, self.chunk_size))
        return Ranked(lanes.where(ids >= first, keys, NO_KEY), ids)

    def scan(self) -> tuple[jax.Array, jax.Array]:
        """Each chunk's largest key, a chunk to a lane, and whether any logit is finite."""

        def note(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
            (maxima, finite), keys = carry, self.chunk(index).key
            finite = lanes.where((keys > NEG_INF_KEY) & (keys < INF_KEY), 1, finite)
            return lanes.put(maxima, index, keys.max()), finite

        start = lanes.full(self.chunks, NO_KEY), lanes.full(self.chunk_size, 0)
        maxima, finite = lanes.loop(self.chunks, note, start)
        return maxima, finite.max() > 0

    def walk(
        self,
        maxima: jax.Array,
        count: Any,
        visit: Callable[[jax.Array, Ranked], None] | None = None,
    ) -> Ranked:
        """Calls `visit(rank, token)` for the `count` best tokens in order, and returns the last."""

        def advance(rank: jax.Array, carry: tuple[jax.Array, Ranked]) -> tuple[jax.Array, Ranked]:
            maxima, last = carry  # `maxima` leaves out the tokens up to `last`
            key = maxima.max()
            index = lanes.first(maxima == key)
            chunk = self.chunk(index)
            candidates = (chunk.key == key) & last.precedes(chunk)
            token = Ranked(key, lanes.where(candidates, chunk.id, self.size).min())
            if visit is not None:
                visit(rank, token)
            remaining = lanes.where(token.precedes(chunk), chunk.key, NO_KEY)
            return lanes.put(maxima, index, remaining.max()), token

        return lanes.loop(count, advance, (maxima, Ranked(jnp.int32(NAN_KEY), jnp.int32(-1))))[1]


def load_logits(row: Ref, start: jax.Array, size: int) -> jax.Array:
    return lanes.load_window(row, start, size).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="k")
def top_k(logits: jax.Array, live: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """A program for each row of `logits` [R, V], where V is at least `LANES`."""

    def top_k(r: jax.Array, logits: Ref, live: Ref, values: Ref, ids: Ref) -> None:
        def load(start: jax.Array, size: int) -> jax.Array:
            chunk = load_logits(logits.at[r], start, size)
            return lanes.where(chunk == chunk, chunk, -jnp.inf)

        def write(rank: jax.Array, token: Ranked) -> None:
            values[r, rank], ids[r, rank] = to_logits(token.key), token.id

        def write_best() -> None:
            row = Row(logits.shape[1], load)
            row.walk(row.scan()[0], k, write)

        def write_padding() -> None:
            lanes.loop(
                k, lambda rank, _: write(rank, Ranked(jnp.int32(NEG_INF_KEY), jnp.int32(-1)))
            )

        jax.lax.cond(live[r], write_best, write_padding)

    outputs = jax.ShapeDtypeStruct((len(live), k), jnp.float32), ints(len(live), k)
    return launch(top_k, len(live), (logits, live), outputs)
