"""The command's time to its first token, first with no compiled programs; and its peak memory.

    python benchmarks/startup.py [MODEL]

The model must be downloaded already. Needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from huggingface_hub import constants

from specjax._cli._arguments import DEFAULT_MODEL

PROMPT = "Why is the sky blue?"


def start_command(model: str, runs: int) -> Iterator[tuple[float, int]]:
    """Seconds to the first token and peak bytes, for runs that share an empty compilation cache."""
    command = [sys.executable, "-m", "specjax", "generate", PROMPT, "--max-new-tokens", "32"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
        for _ in range(runs):
            began = time.perf_counter()
            process = subprocess.Popen(
                [*command, "--model", model],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
            assert process.stdout is not None
            process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            yield seconds, usage.ru_maxrss * 1024


def describe(name: str, seconds: float, peak_bytes: int) -> str:
    return f"{name}: first token after {seconds:.1f} s; peak memory {peak_bytes / 1e9:.2f} GB"


def main() -> None:
    for i, (seconds, peak) in enumerate(start_command(*sys.argv[1:] or [DEFAULT_MODEL], runs=4)):
        print(describe("later run" if i else "first run", seconds, peak))


if __name__ == "__main__":
    main()
