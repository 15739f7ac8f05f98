"""Finds the compiled library and calls its handlers."""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np


def use_instruction_set(loaded: ctypes.CDLL, name: str) -> None:
    loaded.specjax_use_instruction_set.restype = ctypes.c_bool
    if not loaded.specjax_use_instruction_set(name.encode()):
        raise ValueError(
            "SPECJAX_CPU must be one of 'amx', 'avx512', 'vnni', 'avx2', 'neon' and 'portable' "
            f"that this CPU runs, got {name!r}"
        )


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    # An editable install keeps the library in another folder than the sources.
    folders = sys.modules["specjax._backends"].__path__
    # The tests name another folder to run on a sanitized build.
    if override := os.environ.get("SPECJAX_LIBRARY_DIR"):
        folders = [override]
    for folder in folders:
        path = Path(folder, "libspecjax.so")
        if path.exists():
            try:
                loaded = ctypes.CDLL(str(path))
            except OSError as error:
                return f"its C++ library does not load ({error})"
            if name := os.environ.get("SPECJAX_CPU"):
                use_instruction_set(loaded, name)
            return loaded
    return "it was installed without its C++ library (install a C++17 compiler, then reinstall)"


def why_missing() -> str | None:
    """Why `ffi` cannot run, or None if it can."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def library() -> ctypes.CDLL:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(f"specjax cannot run implementation='ffi': {loaded}")
    return loaded


@functools.cache
def _register(name: str) -> str:
    # A handler that is refused while the backend starts takes the whole backend down with it.
    jax.devices("cpu")
    target = f"specjax_{name}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library()[target]), platform="cpu")
    return target


def call(
    name: str,
    results: Any,
    *arguments: jax.Array,
    in_place: Mapping[int, int] | None = None,
    **attributes: Any,
) -> Any:
    """Calls a handler. `in_place` maps an argument's index to the result that reuses its buffer."""
    handler = jax.ffi.ffi_call(
        _register(name),
        results,
        vmap_method="sequential",
        input_output_aliases=dict(in_place or {}),
    )

    def refuse(*_: Any) -> Any:
        raise TypeError(
            f"specjax's C++ kernel {name} has no derivative: pass implementation='xla' to the"
            " operation, or to from_pretrained for a built-in model"
        )

    function = jax.custom_jvp(lambda *arguments: handler(*arguments, **attributes))
    function.defjvp(refuse)
    return function(*arguments)


def or_empty(array: jax.Array | None, dtype: type = np.float32) -> Any:
    """An empty operand tells a handler to leave out the step that needs it."""
    return np.zeros(0, dtype) if array is None else array
