"""Control flow that keeps a KV cache in place, where XLA would otherwise copy it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def cond_in_place(needed: jax.Array, update: Callable[[T], T], carry: T) -> T:
    """A `cond`, as a loop that runs once or not at all: jax 0.10 copies a cache around a `cond`."""
    done = jnp.zeros_like(needed)
    return jax.lax.while_loop(lambda c: c[0], lambda c: (done, update(c[1])), (needed, carry))[1]


def switch_in_place(index: jax.Array, branches: Sequence[Callable[[T], T]], carry: T) -> T:
    for i, branch in enumerate(branches):
        carry = cond_in_place(index == i, branch, carry)
    return carry


def order_after(logits: jax.Array, path: jax.Array) -> jax.Array:
    """A `path` that was known beforehand, made to depend on its pass's `logits` [B, R, V].

    XLA orders by data alone, and copies a cache whose commit could run before attention has read
    it. jax 0.10 drops an `optimization_barrier` too early to prevent that. So the path's padding,
    which means nothing, is computed from the logits.
    """
    return jnp.where(path >= 0, path, -1 - jnp.isnan(logits[:, :1, 0]).astype(jnp.int32))
