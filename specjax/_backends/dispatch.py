"""Chooses among an operation's implementations."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax

from specjax._backends import native
from specjax._backends.gpu import support

Implementation = Literal["xla", "ffi", "pallas"] | None
T = TypeVar("T")


def check_implementation(implementation: Implementation) -> None:
    """Raises, with the reason, unless `implementation` can run here."""
    if implementation not in (None, "xla", "ffi", "pallas"):
        raise ValueError(
            f"implementation must be 'xla', 'ffi', 'pallas' or None, got {implementation!r}"
        )
    if implementation == "pallas" and (reason := support.why_unavailable()):
        raise RuntimeError(f"specjax cannot run implementation='pallas': {reason}")
    if implementation == "ffi":
        native.library()


@functools.cache
def ffi_available() -> bool:
    """Whether `ffi` can run. Where it cannot and that costs speed, says so once."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        return False
    reason = native.why_missing()
    if reason is not None and jax.default_backend() == "cpu":
        warnings.warn(f"specjax runs on implementation='xla', slowly: {reason}", stacklevel=2)
    return reason is None


def dispatch(
    implementation: Implementation,
    *arguments: Any,
    xla: Callable[..., T],
    ffi: Callable[..., T],
    pallas: Callable[..., T] | None = None,
) -> T:
    """Runs the named implementation; for None, `ffi` when compiling for a CPU and else `xla`.

    An operation that XLA does well on a GPU, such as a matmul, has no kernel, and its XLA code is
    its `pallas` implementation too.
    """
    check_implementation(implementation)
    if implementation == "pallas":
        return (pallas or xla)(*arguments)
    if implementation == "ffi":
        return ffi(*arguments)
    if implementation == "xla" or not ffi_available():
        return xla(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=ffi, default=xla)


def looping_on_cpu(
    implementation: Implementation, *, loop: Callable[[], T], at_once: Callable[[], T]
) -> T:
    """Runs `loop` on a CPU, to save arithmetic, and `at_once` elsewhere, to save launches."""
    if implementation == "ffi":
        return loop()
    if implementation == "pallas":
        return at_once()
    return jax.lax.platform_dependent(cpu=loop, default=at_once)
