"""The kind of device that programs are shaped for. Any such program is correct on any device."""

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_gpu() -> bool:
    """There the host runs the control flow, and waits to read each loop test and branch index."""
    return jax.default_backend() == "gpu"
