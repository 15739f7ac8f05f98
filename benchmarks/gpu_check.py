"""Checks specjax on this machine's GPU, times it beside transformers, and writes one report.

Each part runs in a process of its own, since a faulty kernel takes its whole process down.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import gpu_report
from gpu_jobs import Job, Scheduler
from gpu_report import Case, Results
from gpu_shapes import REAL, REHEARSAL, SHAPES, Sizes

ROOT = Path(__file__).resolve().parents[1]
# The kernels that a round runs come first.
SUITES = {
    "attention": ["tests/nn/test_attention_kernel.py"],
    "sampling": ["tests/sampling/test_kernels.py"],
    "the round": [
        "tests/round/test_kernels.py::test_every_ending",
        "tests/round/test_kernels.py::test_wild_proposals",
    ],
    "ops": ["tests/ops"],
    "sglang": ["tests/sglang"],
}
SPARE_BYTES = 5e9  # for a process's CUDA context, and for what XLA allocates to tune its matmuls


def decoding_job(part: str, case: Case, sizes: Sizes) -> Job:
    shape, nodes = SHAPES[case.model], sizes.nodes[-1]
    words = ["benchmarks/gpu_decoding.py", part, *map(str, case)]
    title = "{}: {}, batch {}, {}, {}".format(part.capitalize(), *case)
    # A dense cache ends in spare slots for a chunk of a prompt.
    slots = 1.0625 * sizes.capacity if case.cache == "dense" else sizes.pool + nodes
    cache = case.batch * slots * shape.token_bytes
    # `xla` writes out float32 scores and logits, in a few copies.
    per_node = 12 * sizes.capacity * shape.num_attention_heads + 6 * shape.vocab_size
    model = 1.05 * shape.weight_bytes + case.batch * nodes * per_node
    if part == "output":  # `generate` compiles with the weights on the card
        return Job(
            title, words, SPARE_BYTES + model + case.batch * 3 * sizes.live * shape.token_bytes
        )
    return Job(title, words, SPARE_BYTES + cache, model)


def transformers_job(model: str, batch: int, sizes: Sizes, python: str | None) -> Job:
    shape = SHAPES[model]
    per_token = 2 * shape.token_bytes + 8 * shape.intermediate_size  # the prompt is one pass
    held = 2e9 + shape.weight_bytes + batch * sizes.pool * per_token
    words = ["benchmarks/gpu_transformers.py", model, str(batch)]
    return Job(f"transformers: {model}, batch {batch}", words, held, python=python)


def suite_job(name: str, rehearse: bool) -> Job:
    words = ["-m", "pytest", *SUITES[name], "-q", "-rfEs", "--tb=short", "--color=no"]
    if rehearse:
        return Job(f"Tests: {name}", [*words, "-m", "pallas", "--pallas=quick"])
    words += ["-m", "pallas or xla", "--pallas=device"]
    if name in ("ops", "sglang") and find_spec("xdist"):
        return Job(f"Tests: {name}", [*words, "-n", "4"], 7e9)
    return Job(f"Tests: {name}", words)


def plan(arguments: argparse.Namespace, sizes: Sizes) -> tuple[Results, list[Job]]:
    """Every part, most valuable first."""
    caches, names, (one, *more) = ("dense", "paged"), ("pallas", "xla"), sizes.batches
    cases = [Case(*x) for x in itertools.product(sizes.models, sizes.batches, caches, names)]
    steps = {case: decoding_job("steps", case, sizes) for case in cases}
    # The smallest model's output is compared on every path, and the others' on one.
    compared = [Case(sizes.models[-1], sizes.compared[0], c, n) for c in caches for n in names]
    compared += [compared[0]._replace(model=model) for model in sizes.models[:-1]]
    output = {case: decoding_job("output", case, sizes) for case in compared}
    peers = {case[:2]: transformers_job(*case[:2], sizes, arguments.torch_python) for case in cases}

    def part(title: str, name: str) -> Job:
        model = ["--model", arguments.model] if arguments.model and name == "rounds" else []
        held = 4 * SPARE_BYTES if model else SPARE_BYTES
        return Job(title, ["benchmarks/gpu_parts.py", name, *model], held, is_markdown=True)

    def timed(batch: int, cache: str) -> list[Job]:
        own = [job for case, job in steps.items() if (case.batch, case.cache) == (batch, cache)]
        return own + [peers[model, batch] for model in sizes.models if cache == "dense"]

    suites, outputs = [suite_job(name, arguments.rehearse) for name in SUITES], [*output.values()]
    jobs = [
        Job("Machine", ["-m", "specjax", "doctor"], 1e9),
        *timed(one, "dense"),
        *outputs[:2],
        *suites[:3],
        part("Same output in float32", "rounds"),
        *timed(more[0], "dense"),
        *(job for batch in reversed(sizes.batches) for job in timed(batch, "paged")),
        *(job for batch in more[1:] for job in timed(batch, "dense")),
        *outputs[2:],
        part("Each kernel's time", "kernels"),
        *suites[3:],
    ]
    results = Results(part("Bandwidth", "card"), steps, output, peers)
    for job in results.card, *jobs:
        if arguments.rehearse and job.words[0] != "-m":
            job.words.append("--rehearse")
    return results, [job for job in jobs if re.search(arguments.only, job.title)]


async def check(arguments: argparse.Namespace, environment: dict[str, str]) -> int:
    sizes = REHEARSAL if arguments.rehearse else REAL
    results, jobs = plan(arguments, sizes)
    if not jobs:
        print(f"No part's title matches --only {arguments.only.pattern!r}.", file=sys.stderr)
        return 2
    heading, everything = ["# specjax on a GPU"], [results.card, *jobs]
    if arguments.rehearse:
        heading = ["# A rehearsal on the CPU interpreter", "Its times say nothing about a GPU."]

    def write() -> None:
        rows = {job.title: job.rows for job in everything if job.rows}
        arguments.report.with_suffix(".json").write_text(json.dumps(rows, indent=1))
        report = heading + gpu_report.summary(results, sizes) + gpu_report.details(everything)
        arguments.report.write_text("\n\n".join(report) + "\n", encoding="utf-8")

    scheduler = Scheduler(environment, arguments.workers, write)
    if arguments.rehearse:
        scheduler.patience = arguments.seconds  # the interpreter is slow, and does not hang
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(arguments.seconds) as deadline:
            loop = asyncio.get_running_loop()
            for number in signal.SIGINT, signal.SIGTERM:
                loop.add_signal_handler(
                    number, lambda: deadline.expired() or deadline.reschedule(0)
                )
            await scheduler.run([results.card])
            if not results.card.rows:
                print(results.card.errors, results.card.output, sep="", file=sys.stderr)
                return 1
            card = results.card.rows[0]
            if card["without_pallas"]:
                heading.append(f"`pallas` is skipped: {card['without_pallas']}.")
                for job in jobs:
                    if "pallas" in job.words:
                        job.status = "skipped"
            scheduler.memory = card["memory"] or scheduler.memory
            if not (arguments.torch_python or all(map(find_spec, ("torch", "transformers")))):
                heading.append("transformers is skipped: it or PyTorch is not installed.")
                for job in results.transformers.values():
                    job.status = "skipped"
            await scheduler.run([job for job in jobs if job.status != "skipped"])
    write()
    print("", *heading, *gpu_report.summary(results, sizes), sep="\n\n")
    wrong = [job for job in everything if job.status.isupper()]
    print(f"\n{len(wrong)} of {len(everything)} parts failed or did not finish.")
    print(f"The report is in {arguments.report}")
    return int(bool(wrong))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option, workers = parser.add_argument, max(1, len(os.sched_getaffinity(0)) * 2 // 3)
    option("--report", type=Path, default=ROOT / "build/gpu-report.md")
    option("--seconds", type=float, default=460, help="the deadline for all the parts together")
    option("--only", type=re.compile, default="", help="a pattern for the titles of parts to run")
    option("--workers", type=int, default=workers, help="parts that run at the same time")
    option("--model", help="a hub id or a folder, for the float32 comparison")
    option("--torch-python", type=os.path.abspath, help="another Python, for transformers")
    option("--rehearse", action="store_true", help="on the CPU interpreter, tiny")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error(f"--workers must be at least 1, got {arguments.workers}")
    if arguments.torch_python and not os.access(arguments.torch_python, os.X_OK):
        parser.error(f"--torch-python must be a program, got {arguments.torch_python}")
    if arguments.model and Path(arguments.model).exists():
        arguments.model = str(Path(arguments.model).resolve())
    arguments.report = arguments.report.resolve()
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)

    folders = filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as programs:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(folders),
            # The parts share XLA's choices of matmul kernels, but nothing of an earlier run.
            "JAX_COMPILATION_CACHE_DIR": programs,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "TORCHINDUCTOR_COMPILE_THREADS": "4",
        }
        if arguments.rehearse:
            environment["JAX_PLATFORMS"] = "cpu"
        return asyncio.run(check(arguments, environment))


if __name__ == "__main__":
    sys.exit(main())
