"""Runs on the CPU the code that specjax shapes for an accelerator."""

import contextlib
from unittest import mock

import jax

# It is a part of `jit`'s cache key, so nothing that was traced for another device is reused.
_backend = jax.make_user_context("cpu")


@contextlib.contextmanager
def tracing_for(backend):
    """`backend` is "gpu", "tpu", or "cpu", which changes nothing."""
    with _backend(backend), mock.patch.object(jax, "default_backend", lambda: backend):
        yield
