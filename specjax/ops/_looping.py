"""Chooses between a loop that skips needless work and doing all the work at once."""

from collections.abc import Callable
from typing import TypeVar

import jax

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
