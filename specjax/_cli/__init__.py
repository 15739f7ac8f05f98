"""The `specjax` command.

Each subcommand is a module with a `run(arguments)`. Importing JAX takes seconds, so a subcommand
checks what it can before it imports the modules that need JAX.
"""

import contextlib
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence

from specjax._cli import _arguments, _terminal

_EXTRAS = {
    **dict.fromkeys(["huggingface_hub", "jinja2", "rich", "safetensors", "tokenizers"], "hub"),
    "gguf": "hub",
    **dict.fromkeys(["llguidance", "referencing"], "constraints"),
    **dict.fromkeys(["pydantic", "starlette", "uvicorn"], "serve"),
}
_CLOSED_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    with _interruptible(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        arguments = _arguments.parser().parse_args(argv)
        try:
            importlib.import_module(f"{__name__}._{arguments.command}").run(arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes stdout again as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _CLOSED_PIPE
        except ModuleNotFoundError as error:
            if error.name not in _EXTRAS:
                raise
            extra = _EXTRAS[error.name]
            return _fail(f"{error.name} is missing: install specjax with its [{extra}] extra")
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            if sys.flags.dev_mode:
                raise
            return _fail(str(error) or type(error).__name__)
    return 0


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    _terminal.note(f"specjax: warning: {message}")


def _fail(message: str) -> int:
    _terminal.note(f"specjax: error: {message}")
    return 1


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Lets Ctrl-C end the process at once. Python's handler waits for XLA to return first."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
