"""Loops that skip needless work."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def cond_in_place(needed: jax.Array, stage: Callable[[T], T], carry: T) -> T:
    """A `cond`, as a loop that runs once or not at all: XLA copies a cache around a `cond`."""
    done = jnp.zeros_like(needed)
    return jax.lax.while_loop(lambda c: c[0], lambda c: (done, stage(c[1])), (needed, carry))[1]
