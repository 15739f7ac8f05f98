"""Where, and whether, the tests marked `pallas` run."""

import contextlib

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
                stack.enter_context(interpret_pallas())
        yield
