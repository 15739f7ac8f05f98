"""Which of the CPU kernel sets runs."""

import contextlib
import ctypes
from collections.abc import Iterator

import jax

from specjax._backends import native

WITH_BF16 = "amx", "avx512"


def instruction_set() -> str:
    name = native.library().specjax_instruction_set
    name.restype = ctypes.c_char_p
    return name().decode()


def sharding() -> jax.sharding.Sharding | None:
    """Where the kernels' weights belong. None leaves them uncommitted, like a user's own arrays."""
    if jax.default_backend() == "cpu":
        return None
    return jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Runs kernels from another set. Programs need not be recompiled, but must have finished."""
    before = instruction_set()
    native.use_instruction_set(native.library(), name)
    try:
        yield
    finally:
        native.use_instruction_set(native.library(), before)
