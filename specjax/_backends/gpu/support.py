"""Whether Pallas kernels can run here, and on what."""

import contextlib
from typing import Any

import jax

OLDEST_JAX = (0, 11, 2)
OLDEST_CARD = (8, 0)
_COMPILING = "compiling"

# Set while kernels are traced without a GPU. It is in every jit key, so a program traced for the
# interpreter is never reused for a device, nor the reverse.
_gpu_override = jax.make_user_context(None)


def interpreted(parameters: Any) -> contextlib.AbstractContextManager[None]:
    """Kernels traced in this context run on the interpreter, with these parameters."""
    return _gpu_override(parameters)


def compiling_only() -> contextlib.AbstractContextManager[None]:
    """Lets kernels be traced for a GPU that this machine lacks."""
    return _gpu_override(_COMPILING)


def interpreter() -> Any:
    """The interpreter's parameters, or None if kernels are to be compiled."""
    return None if _gpu_override.value == _COMPILING else _gpu_override.value


def why_jax_is_unfit() -> str | None:
    if jax.__version_info__ >= OLDEST_JAX:
        return None
    return (
        f"it needs jax {_format_version(OLDEST_JAX)} or later, and so Python 3.12 or later, "
        f"and this is jax {_format_version(jax.__version_info__)}"
    )


def why_unavailable() -> str | None:
    """Why `pallas` cannot run, or None if it can."""
    if reason := why_jax_is_unfit():
        return reason
    if _gpu_override.value is not None:
        return None
    device = default_device()
    needs = f"it needs an NVIDIA GPU of compute capability {_format_version(OLDEST_CARD)} or later"
    capability = compute_capability(device)
    if capability is None:
        return (
            f"{needs} and jax[cuda13] or jax[cuda12], and JAX is running on {device.device_kind} "
            "(tests can use specjax.testing.interpret_pallas())"
        )
    if capability < OLDEST_CARD:
        has = _format_version(capability)
        return f"{needs}, such as an A100 or an L4, and {device.device_kind} has {has}"
    return None


def default_device() -> Any:
    """The device that a computation goes to unless its arguments are committed elsewhere."""
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def compute_capability(device: Any) -> tuple[int, ...] | None:
    """(8, 9) for an L4, and None for anything but an NVIDIA GPU."""
    # AMD's cards state one too, such as "gfx942".
    parts = str(getattr(device, "compute_capability", "")).split(".")
    if device.platform != "gpu" or len(parts) != 2 or not all(map(str.isdigit, parts)):
        return None
    return tuple(map(int, parts))


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
