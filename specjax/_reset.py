"""Clears some requests' part of any drafter's state."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax._protocols import Drafter, Setup
from specjax.ops._indexing import select


def reset(drafter: Drafter, state: Any, which: jax.Array, setup: Setup) -> Any:
    """By the drafter's own `reset`, or else back to what `init` gives, where `which` [B] is true.

    A shape alone does not say which axis counts requests, but a second batch size does. An array
    that does not grow with the batch is shared by the requests, and is kept.
    """
    if (own := getattr(drafter, "reset", None)) is not None:
        return own(state, which)
    doubled = dataclasses.replace(setup, batch=2 * setup.batch)
    fresh = jax.tree.leaves(drafter.init(setup))
    larger = jax.tree.leaves(jax.eval_shape(drafter.init, doubled))
    leaves, structure = jax.tree.flatten(state)
    refusal = TypeError(
        f"cannot tell which part of {type(drafter).__name__}'s state is one request's: give it a"
        " method reset(state, rows)"
    )
    if not len(leaves) == len(fresh) == len(larger):
        raise refusal

    def cleared(old: jax.Array, new: jax.Array, large: jax.ShapeDtypeStruct) -> jax.Array:
        sizes = list(zip(jnp.shape(new), large.shape, strict=True))
        grown = [(one, two) for one, two in sizes if one != two]
        if not grown:
            return old
        if grown != [(setup.batch, doubled.batch)]:
            raise refusal
        return select(which, new, old, axis=sizes.index(grown[0]))

    return jax.tree.unflatten(structure, list(map(cleared, leaves, fresh, larger)))
