"""Runs the parts of `gpu_check.py` as processes that share one card.

Compiling takes most of the time, so the jobs run side by side. A job asks for `memory_turn()`
before it allocates a model, and for `alone()` while it times, which pauses all the others.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

_MEMORY_FRACTION = 0.95  # of the card, which the jobs share
_SUPERVISED = "SPECJAX_GPU_CHECK"
_PREFIX = "@gpu-check "
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out.of.memory", re.IGNORECASE)


def save(**row: Any) -> None:
    """Puts a result in the report at once."""
    print(_PREFIX + json.dumps(row), flush=True)


def memory_turn() -> None:
    """Waits until the job may use its `turn_bytes`. The turn ends with the process."""
    _ask("turn")


@contextlib.contextmanager
def alone() -> Iterator[None]:
    _ask("pause")
    try:
        yield
    finally:
        _ask("resume")


def _ask(request: str) -> None:
    if _SUPERVISED in os.environ:
        print(_PREFIX + json.dumps(request), flush=True)
        sys.stdin.readline()


@dataclasses.dataclass(eq=False)
class Job:
    title: str
    words: list[str]  # Python's arguments
    held_bytes: float = 3e9  # of the card's memory, from start to end
    turn_bytes: float = 0  # more, after `memory_turn`
    is_markdown: bool = False
    python: str | None = None  # by default this one
    status: str = "NOT RUN"  # in capitals if it fails the check
    seconds: float = 0
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    output: str = ""
    errors: str = ""


@dataclasses.dataclass
class Scheduler:
    environment: dict[str, str]
    workers: int
    on_change: Callable[[], None]
    memory: float = float("inf")  # bytes, for all the jobs together
    patience: float = 90  # seconds for a turn or a pause, so that a hung kernel costs one job

    def __post_init__(self) -> None:
        self._turn, self._pause = asyncio.Lock(), asyncio.Lock()
        self._groups: set[int] = set()

    async def run(self, jobs: list[Job]) -> None:
        """Starts the jobs in order, as memory allows. Cancelling it ends their processes."""
        for job in jobs:
            if not self._fit(job):
                job.status = "too large for this card"
        waiting = list(filter(self._fit, jobs))
        running: dict[asyncio.Task[None], Job] = {}
        async with asyncio.TaskGroup() as tasks:
            while waiting or running:
                has_room = waiting and self._fit(waiting[0], *running.values())
                if has_room and len(running) < self.workers:
                    job = waiting.pop(0)
                    running[tasks.create_task(self._supervise(job))] = job
                    continue
                ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                waiting += filter(self._gets_the_whole_card, map(running.pop, ended))

    def _fit(self, *jobs: Job) -> bool:
        held = sum(job.held_bytes for job in jobs)
        return held + max(job.turn_bytes for job in jobs) <= self.memory

    def _gets_the_whole_card(self, job: Job) -> bool:
        """A job's memory is an estimate, so one that ran out of it has a second try."""
        ran_out = job.status == "FAILED" and _OUT_OF_MEMORY.search(job.errors)
        if not ran_out or job.held_bytes >= self.memory:
            return False
        job.held_bytes, job.turn_bytes = self.memory, 0
        return True

    async def _supervise(self, job: Job) -> None:
        share = (job.held_bytes + job.turn_bytes) / self.memory or 1
        environment = self.environment | {
            _SUPERVISED: "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_CLIENT_MEM_FRACTION": f"{_MEMORY_FRACTION * share:.4f}",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "",  # its old name; JAX refuses to get both
        }
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            async with self._pause:
                process = await asyncio.create_subprocess_exec(
                    *(job.python or sys.executable, "-u", *job.words),
                    env=environment,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=errors,
                    limit=2**26,
                    process_group=0,  # so that its workers pause and end with it
                )
                self._groups.add(process.pid)
            began, job.status, job.output = time.monotonic(), "OUT OF TIME", ""
            try:
                await self._serve(job, process)
                job.status = "passed" if process.returncode == 0 else "FAILED"
            except (TimeoutError, ConnectionError) as error:
                job.status = "HUNG" if isinstance(error, TimeoutError) else "FAILED"
            finally:
                errors.seek(0)
                job.errors, job.seconds = errors.read(), time.monotonic() - began
                print(f"{job.title}: {job.status} ({job.seconds:.0f} s)", flush=True)
                self.on_change()

    async def _serve(self, job: Job, process: Any) -> None:
        """Answers the job's requests until it ends. It keeps the card until its process is gone."""
        async with contextlib.AsyncExitStack() as turn, contextlib.AsyncExitStack() as pause:
            try:
                while line := (await process.stdout.readline()).decode(errors="replace"):
                    text, _, message = line.partition(_PREFIX)
                    job.output += text
                    request = json.loads(message or "null")
                    if request == "turn":
                        await turn.enter_async_context(self._turn)
                        await turn.enter_async_context(asyncio.timeout(self.patience))
                    elif request == "pause":
                        await pause.enter_async_context(self._pausing_all_but(process.pid))
                        await pause.enter_async_context(asyncio.timeout(self.patience))
                    elif request == "resume":
                        await pause.aclose()
                    elif request:
                        job.rows.append(request)
                    if isinstance(request, str):
                        process.stdin.write(b"\n")
                        await process.stdin.drain()
                    else:
                        self.on_change()
                await process.wait()
            finally:
                await self._end(job, process)

    async def _end(self, job: Job, process: Any) -> None:
        self._groups.remove(process.pid)
        try:
            # After an interrupt, pytest prints what it has, and Python where it was.
            _signal({process.pid}, signal.SIGINT)
            _signal({process.pid}, signal.SIGCONT)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(3):
                    while text := await process.stdout.read(2**16):
                        job.output += text.decode(errors="replace")
        finally:
            _signal({process.pid}, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 3)

    @contextlib.asynccontextmanager
    async def _pausing_all_but(self, group: int) -> AsyncIterator[None]:
        async with self._pause:
            _signal(self._groups - {group}, signal.SIGSTOP)
            try:
                await asyncio.sleep(0.1)  # for the kernels that they have launched
                yield
            finally:
                _signal(self._groups, signal.SIGCONT)


def _signal(groups: set[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)
