"""The command's time to its first token, first with no compiled programs; and its peak memory.

    python benchmarks/startup.py [MODEL]

The model must be downloaded already. Needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time

from huggingface_hub import constants

COMMAND = [sys.executable, "-m", "specjax", "generate", "Why is the sky blue?"]


def main() -> None:
    model = ["--model", sys.argv[1]] if sys.argv[1:] else []
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
        for name in ("first run", "later run", "later run", "later run"):
            began = time.perf_counter()
            process = subprocess.Popen(
                [*COMMAND, *model, "--max-new-tokens", "32"],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
            assert process.stdout is not None
            arrivals = []
            while os.read(process.stdout.fileno(), 4096):
                arrivals.append(time.perf_counter() - began)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            print(
                f"{name}: first token after {arrivals[0]:.1f} s, second after {arrivals[1]:.1f} s; "
                f"peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
            )


if __name__ == "__main__":
    main()
