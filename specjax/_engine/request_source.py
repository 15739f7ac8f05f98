"""Reads the caller's requests so that an interrupt loses none of them in silence."""

import inspect
import itertools
import traceback
from collections.abc import Iterator
from typing import Any


class RequestSource:
    """An iterator's items, each of which stays here until it is taken.

    Attributes:
        taken: how many requests have been taken. Add one to take the one that `peek` gives.
        ended: whether the iterator has ended or raised.
    """

    def __init__(self, requests: Iterator[Any]) -> None:
        self.taken, self.ended = 0, False
        self._requests = requests
        self._read: dict[int, Any] = {}  # the last item, under its number
        self._failure: Exception | None = None
        self._interrupted: RuntimeError | None = None

    def peek(self) -> tuple[int, Any] | None:
        """The next request's number and the request, or None if there is none for now."""
        if not self.ended and self._read.get(self.taken) is None:
            self._read = {}
            self._read_next()
        request = self._read.get(self.taken)
        return None if request is None else (self.taken, request)

    def take_failure(self) -> Exception | None:
        """Once, what the iterator raised."""
        failure, self._failure = self._failure, None
        return failure

    def _read_next(self) -> None:
        try:
            # One C call reads and stores the item, so no interrupt can come in between.
            self._read.update(enumerate(itertools.islice(self._requests, 1), self.taken))
        except Exception as error:
            self.ended, self._failure = True, error
        except BaseException as interrupt:
            frames = traceback.walk_tb(interrupt.__traceback__)
            if any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames):
                self._interrupted = RuntimeError(
                    f"{type(interrupt).__name__} was raised inside the generator of requests, which"
                    f" ended it after {self.taken}. Those have completed; the rest need a new call"
                )
            raise
        else:
            if not self._read:
                self.ended, self._failure = True, self._interrupted
            self._interrupted = None
