import gc
import os
import signal
from pathlib import Path

import jax
import pytest

pytest_plugins = ["support.pallas_plugin"]


def pytest_configure():
    # Tracing leaves millions of long-lived objects, which each full collection walks again.
    gc.set_threshold(100_000, 50, 100)
    # Most of a test is compilation. This jaxlib has a second code generator, three times as quick.
    if jax.config.values["jax_disable_most_optimizations"] and jax.__version__ == "0.10.2":
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True, scope="module")
def spare_memory_maps():
    """Each compiled program takes some, and Linux aborts the process at 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["xla", "ffi"])
def implementation(request):
    return request.param


@pytest.fixture
def ctrl_c():
    """SIGINT raises KeyboardInterrupt, even in a background job, which starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
