"""Greedy verification of one request's tree, and truncation of the accepted tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import Ref
from specjax._backends.gpu.launch import Padded, launch, padded
from specjax._util.indexing import ints


def walk(
    tokens: jax.Array,
    parents: jax.Array,
    target_tokens: jax.Array,
    valid: jax.Array,
    forced: jax.Array | None,
    width: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The tokens, count and path of `verify_greedy`, given one node in each lane."""
    every_node = lanes.iota(len(tokens))
    parents = lanes.where(valid & (parents < every_node), parents, -1)

    def descend(carry: Any) -> Any:
        node, emitted, count, path = carry
        token = lanes.at(target_tokens, node)
        child = lanes.first((parents == node) & (tokens == token) & (token >= 0))
        if forced is not None:
            flagged = lanes.first((parents == node) & forced)
            child = lanes.where(flagged >= 0, flagged, child)
            token = lanes.where(flagged >= 0, lanes.at(tokens, flagged), token)
        return child, lanes.put(emitted, count, token), count + 1, lanes.put(path, count, node)

    root, none = lanes.first(valid & (every_node == 0)), lanes.full(width, -1)
    start = root, none, jnp.int32(0), none
    _, emitted, count, path = jax.lax.while_loop(
        lambda carry: (carry[0] >= 0) & (carry[2] < width), descend, start
    )
    return emitted, count, path


def cut(tokens: jax.Array, count: jax.Array, eos: Ref) -> tuple[jax.Array, jax.Array]:
    """How many of the first `count` tokens go up to the first EOS, and whether there is one."""

    def mark(i: jax.Array, marks: jax.Array) -> jax.Array:
        return lanes.where(tokens == eos[i], 1, marks)

    is_eos = lanes.loop(eos.shape[0], mark, lanes.full(len(tokens), 0)) != 0
    end = lanes.first(is_eos & (keep(tokens, count) >= 0))
    return lanes.where(end >= 0, end + 1, count), end >= 0


def keep(vector: jax.Array, count: jax.Array) -> jax.Array:
    """The first `count` lanes, then -1."""
    return lanes.where(lanes.iota(len(vector)) < count, vector, -1)


def _accepted(batch: int, width: int) -> tuple[Padded, jax.ShapeDtypeStruct, Padded]:
    return Padded((batch, width)), ints(batch), Padded((batch, width))


def _store(b: jax.Array, refs: Ref, tokens: jax.Array, count: jax.Array, path: jax.Array) -> None:
    lanes.store(refs[0].at[b], tokens)
    lanes.write(refs[1], b, count)
    lanes.store(refs[2].at[b], path)


@functools.partial(jax.jit, static_argnames="width")
def verify_greedy(*fields: jax.Array, width: int) -> tuple[jax.Array, ...]:
    """Takes tokens, parents, target tokens, validity and forced flags."""

    def verify_greedy(b: jax.Array, fields: Ref, accepted: Ref) -> None:
        tokens, parents, wanted, valid, forced = (lanes.load(field.at[b]) for field in fields)
        _store(b, accepted, *walk(tokens, parents, wanted, valid != 0, forced != 0, width))

    batch, inputs = len(fields[0]), [padded(field, 0) for field in fields]
    return launch(verify_greedy, batch, (inputs,), (_accepted(batch, width),))[0]


@jax.jit
def truncate(
    tokens: jax.Array, count: jax.Array, path: jax.Array, budget: jax.Array, eos: jax.Array
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    batch, width = tokens.shape

    def truncate(b: jax.Array, given: Ref, budget: Ref, eos: Ref, kept: Ref, ended: Ref) -> None:
        tokens, path = lanes.load(given[0].at[b]), lanes.load(given[2].at[b])
        count, hit_eos = cut(tokens, jnp.minimum(given[1][b], budget[b]).clip(0, width), eos)
        _store(b, kept, keep(tokens, count), count, keep(path, count))
        lanes.write(ended, b, hit_eos)

    inputs = (padded(tokens), count, padded(path)), budget, eos
    outputs = _accepted(batch, width), jax.ShapeDtypeStruct((batch,), bool)
    return launch(truncate, batch, inputs, outputs)
