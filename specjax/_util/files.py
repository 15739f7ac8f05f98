"""Where specjax keeps files, and how it replaces one."""

import os
import sys
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    """Raises `RuntimeError` if the user has no home."""
    if os.path.isabs(base := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(base, "specjax")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "specjax"


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never half of it. Only its owner may read it."""
    path = path.resolve()
    descriptor, partial = tempfile.mkstemp(".partial", path.name, path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
