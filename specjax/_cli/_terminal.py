"""Writes text that came from a model, a file or a server without letting it drive the terminal."""

import re
import sys
from collections.abc import Sequence

# C0 and C1 controls other than tab and newline. Every escape sequence starts with one of them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Spells out control characters. It has no state, so it can be applied piece by piece."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


def write(text: str, styles: Sequence[str] = ()) -> None:
    """Writes and flushes stdout: as UTF-8 to a file or pipe, and escaped to a terminal.

    Only a terminal gets the `styles`, which are the numbers of its colours and effects.
    """
    if sys.stdout.isatty():
        text = escape_controls(text)
        text = f"\x1b[{';'.join(styles)}m{text}\x1b[0m" if styles else text
        data = text.encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode(errors="replace")
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def note(message: str) -> None:
    """One line of statistics, a warning or an error."""
    print(one_line(message), file=sys.stderr, flush=True)


def progress(message: str) -> None:
    """A note that matters only to a person who is waiting."""
    if sys.stderr.isatty():
        note(message)
