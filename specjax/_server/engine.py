"""Runs one `generate_many` in a thread, for requests that come from other threads."""

import collections
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

import specjax

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Job:
    """A request and its output so far. Only the latest is kept, so a slow reader costs nothing."""

    request: specjax.Request
    notify: Callable[[], object]  # called from the engine's thread, when either below has changed
    latest: specjax.Completion | None = None
    failed: bool = False
    cancelled: bool = False


class Engine:
    """`start` makes a streaming `generate_many` of the requests that it is given."""

    def __init__(
        self, start: Callable[[Iterator[specjax.Request | None]], specjax.Completions]
    ) -> None:
        self._start = start
        self._changed = threading.Condition()
        self._queue = collections.deque[Job]()
        self._running = set[Job]()  # those that `generate_many` has read
        self._closed = False
        self._completions = start(self._requests())
        self._thread = threading.Thread(target=self._run, name="specjax-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return not self._closed

    @property
    def load(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._queue)}

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._queue.extend(jobs)
            self._changed.notify()
        if self._closed:
            self._fail(waiting_too=True)

    def cancel(self, job: Job) -> None:
        """Frees its place in the queue, or its row and its pages. It may have ended already."""
        with self._changed:
            job.cancelled = True
            if job in self._running:
                self._completions.cancel(job)
            elif job in self._queue:
                self._queue.remove(job)

    def close(self) -> None:
        """Waits for the jobs that it has."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _requests(self) -> Iterator[specjax.Request | None]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._running or self._closed)
                if job := (self._queue.popleft() if self._queue else None):
                    self._running.add(job)
                elif self._closed:
                    return
            yield None if job is None else dataclasses.replace(job.request, id=job)

    def _run(self) -> None:
        try:
            while not self._deliver():
                self._fail(waiting_too=False)
                del self._completions  # Its cache must go before another is allocated.
                self._completions = self._start(self._requests())
        finally:
            self._closed = True
            self._fail(waiting_too=True)

    def _deliver(self) -> bool:
        """Hands each output to its job. False if the batch was lost, as when memory runs out."""
        try:
            for completion in self._completions:
                job: Job = completion.id
                if completion.status != specjax.Status.RUNNING:
                    with self._changed:
                        self._running.remove(job)
                elif job.cancelled:  # while it was being read, when `cancel` could not find it
                    self._completions.cancel(job)
                job.latest = completion
                if not job.cancelled:
                    job.notify()
        except Exception:
            _log.exception("the batch failed; its requests get an error")
            return False
        return True

    def _fail(self, *, waiting_too: bool) -> None:
        with self._changed:
            jobs, self._running = [*self._running], set()
            while waiting_too and self._queue:
                jobs.append(self._queue.popleft())
        for job in jobs:
            job.failed = True
            job.notify()
