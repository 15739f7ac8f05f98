"""Sums up a benchmark by category, as data or as a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from specjax._cli import _terminal
from specjax._cli._prompts import Prompt
from specjax._cli._run import Difference, Run, ratio, speed

_HEADER = (
    ("", "decode", "plain", "", "tokens", "prefill", "total", "plain", ""),
    ("category", "tok/s", "tok/s", "ratio", "a round", "tok/s", "s", "s", "identical"),
)


class Trial(NamedTuple):
    prompt: Prompt
    plain: Run
    speculative: Run
    difference: Difference | None
    greedy: Run | None = None  # plain greedy decoding, if the other two were sampled


def record(trials: Sequence[Trial]) -> dict[str, Any]:
    return {
        "total": _summary(trials),
        "categories": _by_category(trials),
        "differences": [
            {"line": trial.prompt.line, **trial.difference._asdict()}
            for trial in trials
            if trial.difference
        ],
    }


def table(trials: Sequence[Trial]) -> str:
    """Never cut to the terminal's width: a wrapped line is better than a lost figure."""
    categories = [_row(name, summary) for name, summary in _by_category(trials).items()]
    overall = _summary(trials)
    total = _row("total", overall)
    columns = zip(*_HEADER, *categories, total, strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    rule = ["-" * width for width in widths]
    lines = [_line(row, widths) for row in (*_HEADER, rule, *categories, rule, total)]
    if share := overall.get("plain_to_greedy"):
        rate = overall["greedy"]["decode_tokens_per_second"]
        lines.append(f"\nPlain sampling ran at {share:.2f}x plain greedy's {rate:.1f} tok/s.\n")
    return "".join(lines)


def _by_category(trials: Sequence[Trial]) -> dict[str, dict[str, Any]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.prompt.category, []).append(trial)
    return {name: _summary(group) for name, group in groups.items()}


def _summary(trials: Sequence[Trial]) -> dict[str, Any]:
    plain = speed([trial.plain for trial in trials])
    speculative = speed([trial.speculative for trial in trials])
    summary = {
        "prompts": len(trials),
        "identical": sum(trial.difference is None for trial in trials),
        "new_tokens": sum(len(trial.speculative.tokens) for trial in trials),
        "ratio": ratio(speculative.decode_tokens_per_second, plain.decode_tokens_per_second),
        "speculative": speculative._asdict(),
        "plain": plain._asdict(),
    }
    if runs := [trial.greedy for trial in trials if trial.greedy]:
        greedy = speed(runs)
        share = ratio(plain.decode_tokens_per_second, greedy.decode_tokens_per_second)
        return summary | {"greedy": greedy._asdict(), "plain_to_greedy": share}
    return summary


def _row(name: str, summary: dict[str, Any]) -> list[str]:
    speculative, plain = summary["speculative"], summary["plain"]
    figures = [
        (speculative["decode_tokens_per_second"], "{:.1f}"),
        (plain["decode_tokens_per_second"], "{:.1f}"),
        (summary["ratio"], "{:.2f}x"),
        (speculative["tokens_per_round"], "{:.2f}"),
        (speculative["prefill_tokens_per_second"], "{:.0f}"),
        (speculative["seconds"], "{:.1f}"),
        (plain["seconds"], "{:.1f}"),
    ]
    same, prompts = summary["identical"], summary["prompts"]
    return [
        _terminal.one_line(name),
        *("-" if value is None else form.format(value) for value, form in figures),
        f"{'yes' if same == prompts else 'NO'} {same}/{prompts}",
    ]


def _line(row: Sequence[str], widths: Sequence[int]) -> str:
    name = row[0] + " " * (widths[0] - cell_len(row[0]))
    figures = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))
    return "  ".join([name, *figures]).rstrip() + "\n"
