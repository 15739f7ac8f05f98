"""Starts `specjax serve` on a free loopback port, for the benchmarks that are its clients."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple


class Server(NamedTuple):
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"


@contextlib.contextmanager
def serve(*flags: object, python: str = sys.executable) -> Iterator[Server]:
    """What it logs other than its line for each request is passed on."""
    words = [python, "-m", "specjax", "serve", "--port", "0", *map(str, flags)]
    process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)

    def pass_on() -> None:
        for line in process.stderr:
            if not re.search("prompt tokens|refused with", line):
                sys.stderr.write(line)

    try:
        for line in process.stderr:
            if ready := re.match(r"Serving .*:(\d+)/v1", line):
                break
            sys.stderr.write(line)
        else:
            raise SystemExit("The server did not start.")
        threading.Thread(target=pass_on, daemon=True).start()
        yield Server(int(ready[1]), process.pid)
    finally:
        process.terminate()
        process.wait()
