"""Keeps Ctrl-C and timeouts out of code that must not be left half done."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_SIGNALS = signal.SIGINT, signal.SIGALRM


def run_uninterrupted(function: Callable[[], object], timeout: float | None = None) -> None:
    """Calls `function`, and only then the Python handlers of the signals that came meanwhile.

    Args:
        timeout: the most seconds that a signal waits, for a function that may block for ever.
    """
    if threading.current_thread() is not threading.main_thread():  # where no handler runs
        function()
        return
    handlers: dict[int, Any] = {n: h for n in _SIGNALS if callable(h := signal.getsignal(n))}
    pending: dict[int, FrameType | None] = {}
    timers: list[threading.Timer] = []
    deferring, thread = True, threading.get_ident()

    def handle(number: int, frame: FrameType | None) -> None:
        if not deferring:
            signal.signal(number, handlers[number])  # It may raise before the loop below does this.
            pending.pop(number, None)
            handlers[number](number, frame)
            return
        pending[number] = frame
        if timeout is not None and not timers:
            timers.append(threading.Timer(timeout, send_again))
            timers[0].start()

    def send_again() -> None:
        nonlocal deferring
        deferring = False
        for number in list(pending):
            signal.pthread_kill(thread, number)  # A real signal, which ends a blocking call.

    try:
        for number in handlers:
            signal.signal(number, handle)
        try:
            function()
        finally:
            for timer in timers:
                timer.cancel()
                timer.join()
    finally:
        deferring, timeout = False, None
        for number, handler in handlers.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
        for timer in timers:
            timer.cancel()
        for number, frame in list(pending.items()):
            handlers[number](number, frame)
