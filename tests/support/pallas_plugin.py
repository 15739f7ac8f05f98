"""Where, and whether, the tests marked `pallas` run."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest

from specjax._backends.gpu import support
from specjax.testing import interpret_pallas


def pytest_addoption(parser):
    parser.addoption(
        "--pallas",
        choices=["quick", "all", "ptx", "device"],
        default="quick",
        help="interpret a few Pallas cases (the default) or all; or run all as PTX, or on a GPU",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "pallas(slow=False): runs kernels; see --pallas")
    config.addinivalue_line("markers", "xla: the twin of a pallas case, which a GPU runs too")


@pytest.fixture(autouse=True)
def _pallas(request):
    marks = list(request.node.iter_markers("pallas"))
    mode = request.config.getoption("pallas")
    with contextlib.ExitStack() as stack:
        if marks:
            if (
                reason := support.why_unavailable()
                if mode == "device"
                else support.why_jax_is_unfit()
            ):
                pytest.skip(f"pallas cannot run: {reason}")
            if mode == "quick" and any(mark.kwargs.get("slow") for mark in marks):
                pytest.skip("the interpreter is slow: use --pallas=all")
            if mode == "ptx":
                from gpu.emulated import emulate_pallas

                stack.enter_context(emulate_pallas())
            elif mode != "device":
                stack.enter_context(_numpy_callbacks())
                stack.enter_context(interpret_pallas())
        yield


@contextlib.contextmanager
def _numpy_callbacks():
    """Each interpreted access is a callback, most of whose time JAX spends on wrapping arrays."""

    def call_back(*arrays, callback, **_):
        return [np.asarray(result) for result in callback(*map(np.array, arrays))]

    def to_int(x):
        return x if isinstance(x, jax.core.Tracer) else int(x)

    with (
        mock.patch("jax._src.callback.io_callback_impl", call_back),
        mock.patch("jax._src.pallas.mosaic_gpu.interpret.shared_memory._to_int", to_int),
    ):
        yield
