"""Loops that skip needless work."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from specjax.ops._dispatch import Implementation

T = TypeVar("T")


def looping_on_cpu(
    implementation: Implementation, *, loop: Callable[[], T], at_once: Callable[[], T]
) -> T:
    """A CPU pays for arithmetic. An accelerator pays for each turn of a loop, in launches."""
    if implementation == "ffi":
        return loop()
    if implementation == "pallas":
        return at_once()
    return jax.lax.platform_dependent(cpu=loop, default=at_once)


def when(needed: jax.Array, stage: Callable[[T], T], carry: T) -> T:
    """A `cond`, as a loop that runs once or not at all: XLA copies a cache around a `cond`."""
    done = jnp.zeros_like(needed)
    return jax.lax.while_loop(lambda c: c[0], lambda c: (done, stage(c[1])), (needed, carry))[1]
