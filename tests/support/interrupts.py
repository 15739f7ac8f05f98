"""Interrupts an iterator at chosen lines of its code."""

import collections
import contextlib
import signal
import sys


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_at_once():
    raise KeyboardInterrupt


@contextlib.contextmanager
def _at_each_line(files, visit):
    def trace(frame, event, _):
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename in files else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def lines_run(iterator, files):
    """How often each line of `files` runs while `iterator` is exhausted."""
    visits = []
    with _at_each_line(files, visits.append):
        list(iterator)
    return collections.Counter(visits)


def finish_despite(interrupt, iterator, lines, random):
    """The items and the number of interrupts. Each of `lines` gets one, at a random visit."""
    left = {line: random.integers(n) for line, n in lines.items()}
    files, items = {file for file, _ in lines}, []

    def visit(line):
        if line in left:
            left[line] -= 1
            if left[line] == -1:
                interrupt()

    for interrupts in range(len(left) + 1):
        with contextlib.suppress(KeyboardInterrupt), _at_each_line(files, visit):
            items.extend(iterator)
            return items, interrupts
    raise AssertionError("there were more interrupts than were sent")
