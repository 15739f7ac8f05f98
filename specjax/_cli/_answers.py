"""The output of `specjax generate --prompts`: JSON lines that are only ever added to.

Each line carries its format's version and all that its answer depends on, so the file is its own
checkpoint, and a run can check every answer that it takes over.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from specjax._cli._jobs import Job

_VERSION = 1
_MARK = b'{"specjax": %d, "index": ' % _VERSION  # how every line begins
_FIELDS = {"specjax": int, "index": int, "prompt_digest": str, "settings": dict}
_ELSEWHERE = "name another --output"


class Answers:
    """An open file of answers.

    Attributes:
        done: the places of the jobs that it answers.
    """

    def __init__(self, file: BinaryIO, path: Path, done: set[int]) -> None:
        self._file, self._path, self.done = file, path, done

    def add(self, job: Job, **answer: Any) -> None:
        record: dict[str, Any] = {"specjax": _VERSION, "index": job.place}
        record |= {} if job.id is None else {"id": job.id}
        record |= answer | {"prompt_digest": job.digest, "settings": job.settings}
        data = json.dumps(record).encode() + b"\n"
        try:
            # Not through the file's buffer, which would fail again as the file is closed.
            while data:
                data = data[os.write(self._file.fileno(), data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise OSError(
                f"cannot write {self._path}: {error.strerror}. Its {len(self.done)} answers are"
                " kept; make room, then run the same command again to resume"
            ) from None
        self.done.add(job.place)


@contextlib.contextmanager
def open_answers(path: Path, jobs: Mapping[int, Job]) -> Iterator[Answers]:
    """Creates the file, or goes on with one that answers these jobs. Any other is left as it is."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; {_ELSEWHERE}")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("a+b"))
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from None
        _lock(file, path)
        file.seek(0)
        done, whole = _read(file, path, jobs)
        file.truncate(whole)
        file.seek(whole)
        yield Answers(file, path, done)


def _lock(file: BinaryIO, path: Path) -> None:
    """Two runs would write each answer twice. The lock ends with the process, however it ends."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"another run is writing {path}") from None
    except OSError:  # Some network file systems have no locks.
        return


def _read(file: BinaryIO, path: Path, jobs: Mapping[int, Job]) -> tuple[set[int], int]:
    """The indices of the answered jobs, and the file's size without a partial last line."""
    done: set[int] = set()
    whole = 0
    for number, line in enumerate(file, start=1):
        if not line.endswith(b"\n"):
            # A crash of the machine can leave zeros where the last write was to go.
            line = line.rstrip(b"\0") if done else line
            if _is_partial_line(line):
                break
        elif not line.strip():
            whole += len(line)
            continue
        record = _parse_record(line, f"{path}, line {number}")
        if problem := _mismatch(record, jobs.get(record["index"])):
            raise ValueError(
                f"{path} is from a different run: {problem}. Restore that, or {_ELSEWHERE}"
            )
        if line.endswith(b"\n"):
            done.add(record["index"])
            whole += len(line)
    return done, whole


def _is_partial_line(line: bytes) -> bool:
    """Whether a kill cut this line short. Complete JSON may be someone else's, and is kept."""
    return _MARK.startswith(line[: len(_MARK)]) and _parse_json(line) is None


def _parse_json(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _parse_record(line: bytes, where: str) -> dict[str, Any]:
    if isinstance(record := _parse_json(line), dict):
        if isinstance(version := record.get("specjax"), int) and version > _VERSION:
            raise ValueError(f"{where}: a newer specjax wrote this; upgrade, or {_ELSEWHERE}")
        if all(isinstance(record.get(name), kind) for name, kind in _FIELDS.items()):
            return record
    raise ValueError(
        f"{where}: not an answer from specjax, so the file is left alone; {_ELSEWHERE}"
    )


def _mismatch(record: dict[str, Any], job: Job | None) -> str | None:
    if job is None:
        return f"it answers prompt number {record['index'] + 1}, which is now missing or bad"
    if record["prompt_digest"] != job.digest:
        return f"it answers another prompt than the one on line {job.line}"
    for name in job.settings | record["settings"]:
        was, now = (
            json.dumps(settings.get(name)) for settings in (record["settings"], job.settings)
        )
        if was != now:
            return f"for the prompt on line {job.line}, {name} was {was} and is now {now}"
    return None
