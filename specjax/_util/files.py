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
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(".partial", target.name, target.parent) as folder:
            partial = Path(folder, target.name)
            partial.touch(0o600)
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
