"""Checks specjax on this machine's GPU, times `pallas` beside `xla`, and writes one report.

Each part runs in a process of its own, since a faulty kernel takes its whole process down.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SUITE = (
    "tests/round/test_kernels.py::test_every_ending",
    "tests/round/test_kernels.py::test_wild_proposals",
    "tests/ops",
    "tests/sglang",
)
NO_GPU = (
    "JAX finds no GPU. It needs an NVIDIA driver and jax[cuda13] or jax[cuda12]; "
    "to try this script on a CPU, use --rehearse."
)


class Part(NamedTuple):
    title: str
    words: list[str]
    share: float  # of the time that is left
    is_markdown: bool = False


def parts(arguments: argparse.Namespace) -> list[Part]:
    def measure(name: str) -> list[str]:
        model = ["--model", arguments.model] if arguments.model else []
        return ["benchmarks/gpu_parts.py", name, *model, *["--rehearse"] * arguments.rehearse]

    workers = min(os.cpu_count() or 1, 8) if arguments.workers is None else arguments.workers
    suite = ["-m", "pytest", *SUITE, "-q", "-rfEs", "--tb=short"]
    suite += ["--color=no", "-n", str(workers)]
    if arguments.rehearse:
        suite += ["-m", "pallas", "--pallas=quick"]
    else:
        suite += ["-m", "pallas or xla", "--pallas=device"]
    return [
        Part("Machine", ["-m", "specjax", "doctor"], 0.2),
        Part("Same output, and a round's time", measure("rounds"), 0.45, is_markdown=True),
        Part("Each kernel's time", measure("kernels"), 0.35, is_markdown=True),
        Part("Conformance suite", suite, 1),
    ]


def run(words: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str, str]:
    """A status, stdout and stderr. What was printed before the time ran out is kept."""
    process = subprocess.Popen(
        [sys.executable, "-u", *words],
        cwd=ROOT,
        env=environment,
        text=True,
        errors="replace",
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,  # so that pytest's workers end with it
    )
    try:
        output = process.communicate(timeout=seconds)
        return "passed" if process.returncode == 0 else "FAILED", *output
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints what it has
        try:
            return "OUT OF TIME", *process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "OUT OF TIME", *process.communicate()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def fenced(text: str, lines: int = 150) -> str:
    return "```\n" + "\n".join(text.strip().splitlines()[-lines:]) + "\n```"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--model", help="a hub id or a folder; by default a seeded random model")
    parser.add_argument("--seconds", type=float, default=350, help="for all the parts together")
    parser.add_argument("--workers", type=int, help="processes for the conformance suite")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU interpreter, tiny")
    arguments = parser.parse_args()
    if arguments.model and Path(arguments.model).exists():
        arguments.model = str(Path(arguments.model).resolve())
    arguments.report.parent.mkdir(parents=True, exist_ok=True)

    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
        ),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the suite's processes share the card
    }
    report = ["# specjax on a GPU"]
    if arguments.rehearse:
        environment["JAX_PLATFORMS"] = "cpu"
        report = ["# A rehearsal on the CPU interpreter", "Its times say nothing about a GPU."]
    deadline, statuses = time.monotonic() + arguments.seconds, []
    for part in parts(arguments):
        print(f"{part.title}... ", end="", flush=True)
        began = time.monotonic()
        status, out, errors = run(part.words, (deadline - began) * part.share, environment)
        if not (statuses or arguments.rehearse or re.search(r"^  gpu ", out, re.MULTILINE)):
            sys.exit(f"\n{out}{errors}\n{NO_GPU}")
        statuses.append(status)
        outcome = f"{status} ({time.monotonic() - began:.0f} s)"
        print(outcome)
        unavailable = re.search(r"^  pallas +unavailable: (.*)", out, re.MULTILINE)
        if unavailable and not arguments.rehearse:
            report.append(f"Only `xla` is checked. `pallas` is skipped: {unavailable[1]}.")
            print(report[-1])
        report += [f"## {part.title}: {outcome}", out.strip() if part.is_markdown else fenced(out)]
        if status != "passed" and errors.strip():
            report.append(fenced(errors, 40))
        arguments.report.write_text("\n\n".join(report) + "\n", encoding="utf-8")
    print(f"The report is in {arguments.report}")
    return int(set(statuses) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
