"""The tables of `gpu_check.py`, from whatever results there are so far."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpu_jobs import Job
from gpu_shapes import Sizes

# `Recycle`'s tokens a round with a fixed tree of 16 nodes, from docs/performance.md.
CPU_ACCEPTANCE = 2.54


class Case(NamedTuple):
    model: str
    batch: int
    cache: str
    implementation: str


class Results(NamedTuple):
    card: Job
    steps: dict[Case, Job]
    output: dict[Case, Job]
    transformers: dict[tuple[str, int], Job]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def fenced(text: str, lines: int) -> str:
    return "```\n" + "\n".join(text.strip().splitlines()[-lines:]) + "\n```"


def summary(results: Results, sizes: Sizes) -> list[str]:
    """Paragraphs of Markdown."""
    if not results.card.rows:
        return []
    card = results.card.rows[0]
    return [
        f"{card['name']}, whose memory moved {card['bandwidth'] / 1e9:.0f} GB/s.",
        *_steps(results, sizes, card["bandwidth"]),
        *_transformers(results),
        *_output(results, sizes),
        *_costs(results, sizes),
    ]


def details(jobs: list[Job]) -> list[str]:
    """Every part's status, and what it printed."""
    rows = ((job.title, job.status, f"{job.seconds:.0f}") for job in jobs)
    paragraphs = ["## Parts", table(["Part", "Status", "Seconds"], rows)]
    for job in jobs:
        errors = "" if job.status == "passed" else job.errors.strip()
        if job.output.strip() or errors:
            paragraphs.append(f"### {job.title}: {job.status}")
        if job.output.strip():
            paragraphs.append(job.output.strip() if job.is_markdown else fenced(job.output, 150))
        if errors:
            paragraphs.append(fenced(errors, 60))
    return paragraphs


def _by_nodes(job: Job, field: str) -> dict[int, Any]:
    return {row["nodes"]: row[field] for row in job.rows}


def _ratio(above: float | None, below: float | None, form: str = ".2f", scale: float = 1) -> str:
    """Empty if either is missing."""
    return format(scale * above / below, form) if above and below else ""


def _steps(results: Results, sizes: Sizes, bandwidth: float) -> list[str]:
    (_, small, large), rows = sizes.nodes, []
    for case, job in sorted(results.steps.items()):
        if not job.rows:
            continue
        seconds, moved = _by_nodes(job, "seconds"), _by_nodes(job, "bytes")
        compiled = _by_nodes(job, "compile_seconds")
        peer = min((row["seconds"] for row in results.transformers[case[:2]].rows), default=None)
        shares = (_ratio(moved.get(n), seconds.get(n), ".0%", 1 / bandwidth) for n in sizes.nodes)
        rows.append(
            [
                *case,
                *(_ratio(seconds.get(nodes), 1e-3) for nodes in sizes.nodes),
                " / ".join(shares),
                " / ".join(_ratio(compiled.get(nodes), 1, ".0f") for nodes in sizes.nodes),
                _ratio(peer, 1e-3),
                _ratio(seconds.get(1), seconds.get(small), scale=CPU_ACCEPTANCE),
                _ratio(peer, seconds.get(small), scale=CPU_ACCEPTANCE),
                _ratio(seconds.get(large), seconds.get(small), scale=CPU_ACCEPTANCE),
            ]
        )
    if not rows:
        return []
    header = ["Shape", "Batch", "Cache", "Implementation", "Plain, ms", f"{small} nodes"]
    header += [f"{large} nodes", "Share of bandwidth", "Compile, s", "transformers, ms"]
    header += ["Speed-up", "Over transformers", f"{large} nodes pay from"]
    return [
        "## A round's time",
        f"Greedy, in bfloat16, with {sizes.live:,} live tokens a request in a capacity of "
        f"{sizes.capacity:,}. A tree's time includes `Recycle`'s drafting. The share counts the "
        "weights and the live keys and values once. Other parts were compiling at the same time.",
        "**Random weights say nothing of acceptance.** The speed-ups are these times for "
        f"{small} nodes at {CPU_ACCEPTANCE} tokens a round, which `Recycle` gave on a CPU with "
        f"SmolLM2-360M and 16 nodes. The last column is the tokens a round at which {large} nodes "
        "would be as fast.",
        table(header, rows),
    ]


def _transformers(results: Results) -> list[str]:
    found = [(key, row) for key, job in sorted(results.transformers.items()) for row in job.rows]
    rows = (
        [*key, row["mode"], f"{1e3 * row['seconds']:.2f}", f"{row['warm_up_seconds']:.0f}"]
        for key, row in found
    )
    if not found:
        return []
    return [
        "## transformers",
        f"{found[0][1]['versions']}. Its cache holds only the live tokens. The table above has "
        "the fastest of the modes that finished.",
        table(["Shape", "Batch", "Mode", "ms a token", "Prompt and warm-up, s"], rows),
    ]


def _output(results: Results, sizes: Sizes) -> list[str]:
    def cells(row: dict[str, Any]) -> list[str]:
        gaps = row["gaps"]
        return [
            f"{len(gaps)} of {row['tokens']}",
            f"{row['requests_that_differ']} of {row['requests']}",
            *(f"{pick(gaps):.4f}" if gaps else "" for pick in (statistics.median, max)),
            f"{row['usual_gap']:.4f}",
            f"{row['tokens_a_round']:.2f}",
        ]

    header = ["Shape", "Batch", "Cache", "Implementation", "Tokens that differ", "Requests"]
    header += ["Median gap", "Largest gap", "Usual gap", "Tokens a round"]
    rows = [[*case, *cells(row)] for case, job in results.output.items() for row in job.rows]
    if not rows:
        return []
    return [
        "## Where bfloat16 parts from plain decoding",
        f"Trees of {sizes.nodes[1]} nodes, held to the text of plain decoding on `xla`. A gap is "
        "how far plain decoding's logit for the tree's token was below its best, and the usual gap "
        "is the median between its two best. Random weights have more near ties than trained ones.",
        table(header, rows),
    ]


def _costs(results: Results, sizes: Sizes) -> list[str]:
    """A `Cost` counts nodes over the batch, so larger batches extend it past the largest tree."""
    lines = []
    for first in sorted(case for case in results.steps if case.batch == 1):
        points: dict[int, float] = {}
        for batch in sizes.batches:
            seconds = _by_nodes(results.steps[first._replace(batch=batch)], "seconds")
            if 1 not in seconds:
                break
            for nodes in sorted(seconds):
                if batch * nodes > max(points, default=0):
                    ratio = round(seconds[nodes] / seconds[1], 2)
                    points[batch * nodes] = max([ratio, *points.values()])
        if len(points) > 1:
            lines.append(f"# {first.model}, {first.cache}, {first.implementation}")
            lines.append(f"_ACCELERATOR = Cost({tuple(points)}, {tuple(points.values())})")
    if not lines:
        return []
    return [
        "## Costs",
        "Each round over its batch's plain step, to replace the line in `specjax/_state/cost.py`.",
        fenced("\n".join(lines), len(lines)),
    ]
