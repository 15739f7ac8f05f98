"""The dtype that a model's matrices are kept in."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax._backends.gpu.support import compute_capability

_DTYPES = "bfloat16", "float16", "float32"
_WEIGHTS_SHARE = 0.8  # of a device's free memory; caches and logits need the rest


def read_dtype(dtype: Any) -> np.dtype:
    for name in _DTYPES:
        if dtype in (name, getattr(jnp, name), np.dtype(name).type):
            return np.dtype(name)
    raise ValueError(f"dtype must be bfloat16, float16 or float32, got {dtype!r}")


def default_dtype(stored: Any, device: Any, weights: int) -> np.dtype:
    """The dtype for `weights` parameters on each `device`, given the config's dtype `stored`."""
    if not _lacks_bfloat16(device):
        return np.dtype(jnp.bfloat16 if stored == "bfloat16" else np.float32)
    memory = device.memory_stats() or {}
    free = memory.get("bytes_limit", np.inf) - memory.get("bytes_in_use", 0)
    if 4 * weights <= _WEIGHTS_SHARE * free:
        return np.dtype(np.float32)
    warnings.warn(
        f"{device.device_kind} has no bfloat16, and float32 weights would take "
        f"{4 * weights / 1e9:.1f} GB of the {free / 1e9:.1f} GB that are free, so the model is "
        "loaded in float16. A request that overflows its range ends in NON_FINITE. "
        "Pass dtype= to choose yourself.",
        stacklevel=2,
    )
    return np.dtype(np.float16)


def _lacks_bfloat16(device: Any) -> bool:
    capability = compute_capability(device)
    return capability is not None and capability < (8, 0)
