"""Keeps JAX's compiled programs in the user's cache folder."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from specjax._util.files import cache_folder

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    try:
        programs = cache_folder() / "programs"
        # JAX runs what it finds here, so nobody else may write to it.
        programs.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # RuntimeError: the user has no home.
        return
    if not os.access(programs, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(programs))
    _replace_damaged(programs)
    # By default JAX skips programs that compile in under a second, and those add up.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _replace_damaged(programs: Path) -> None:
    """Deletes what JAX warns that it cannot read, such as a file that a kill cut short.

    JAX then compiles the program, but stores it only if no file has its name. The warning names the
    function and not the file, so all of that function's programs go.
    """
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if match := _UNREADABLE.match(str(message)):
            with contextlib.suppress(OSError):
                for file in programs.glob(f"{match[1]}-*"):
                    file.unlink()
                return
        show(message, *details, **more)

    warnings.filterwarnings("always", _UNREADABLE.pattern)
    warnings.showwarning = delete_or_show
