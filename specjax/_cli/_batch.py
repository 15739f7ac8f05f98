"""`specjax generate --prompts FILE --output FILE`: answers a file of prompts."""

import argparse
import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from specjax._cli import _answers, _constraint, _inputs, _memory, _prompts, _terminal
from specjax._cli._jobs import Job, JobParser
from specjax.text._sandbox import TemplateTimeout

_MOST_ALIKE = 10  # lines with the same error that are each reported
_LARGEST_BUDGET = 1 << 24  # more than any model's context


def run(arguments: argparse.Namespace) -> None:
    if arguments.output is None:
        raise ValueError("--prompts needs --output, the file to write the answers to")
    if arguments.compare:
        raise ValueError("--compare is for a single prompt; for a file, use specjax bench")
    if arguments.memory is not None and arguments.memory.resolve() == arguments.output.resolve():
        raise ValueError("--memory and --output must be different files")
    _inputs.check_drafter_name(arguments.drafter)
    lines = _prompts.numbered_lines(arguments.prompts)
    encode = _inputs.PromptEncoder(arguments.model, arguments.raw, arguments.revision)
    parse = JobParser(arguments, encode)
    jobs = _read_jobs(lines, parse, arguments)
    _inputs.check_sampling(arguments, any("temperature" in job.settings for job in jobs.values()))
    constraint, memory = _constraint.load(arguments), _memory.load(arguments, encode.tokenizer)

    with _answers.open_answers(arguments.output, jobs) as answers:
        left = [job for job in jobs.values() if job.place not in answers.done]
        if answers.done:
            _terminal.note(f"{arguments.output} already has {len(answers.done)} of {len(jobs)}.")
        if left := [job for job in left if _has_sound_budget(job, arguments)]:
            from specjax._cli._runner import Runner

            runner = Runner(arguments, encode.tokenizer, constraint, memory)
            encode.announce()
            if parse.unread:
                names = ", ".join(f'"{name}"' for name in parse.unread)
                _terminal.note(f"specjax: warning: {arguments.prompts}: ignoring {names:.200}")
            began, emitted, done = time.perf_counter(), 0, len(answers.done)
            with _progress(done, done + len(left)) as advance:
                for job, outcome in runner.answer(left):
                    advance()
                    if isinstance(outcome, str):
                        _report(arguments, [job.line], outcome)
                    else:
                        answers.add(job, **outcome)
                        emitted += len(outcome["tokens"])
            _memory.save(arguments, runner.memory, encode.tokenizer)
            count, seconds = len(answers.done) - done, time.perf_counter() - began
            _terminal.note(f"{count} answered: {emitted} tokens in {seconds:.1f} s")
    # What failed has no line in the output, so the next run tries it again.
    if failed := len(lines) - len(answers.done):
        raise ValueError(
            f"{failed} of {len(lines)} prompts failed; the rest are answered in {arguments.output}"
        )


def _read_jobs(
    lines: list[tuple[int, str]], parse: JobParser, arguments: argparse.Namespace
) -> dict[int, Job]:
    """The good lines, by place. The bad ones are reported, and it raises if all are bad."""
    jobs, errors = {}, collections.defaultdict(list)
    for place, (line, text) in enumerate(lines):
        try:
            jobs[place] = parse(place, line, text)
        except TemplateTimeout as error:  # It would take as long on every other line.
            raise ValueError(f"{arguments.prompts}, line {line}: {error}") from None
        except ValueError as error:
            errors[str(error)].append(line)
    if not jobs and len(errors) == 1:
        [(message, numbers)] = errors.items()
        raise ValueError(f"{_where(arguments, numbers)}: {message}")
    for message, numbers in errors.items():
        for group in [numbers] if len(numbers) > _MOST_ALIKE else [[n] for n in numbers]:
            _report(arguments, group, message)
    if not jobs:
        raise ValueError(f"{arguments.prompts} has no line that can be answered")
    return jobs


def _has_sound_budget(job: Job, arguments: argparse.Namespace) -> bool:
    """Reports a line that asks for more than any model can give, which is taken for a slip."""
    budget = job.settings["max_new_tokens"]
    if budget <= max(_LARGEST_BUDGET, arguments.max_new_tokens):
        return True
    _report(arguments, [job.line], f"a budget of {budget} tokens is more than any context holds")
    return False


def _report(arguments: argparse.Namespace, lines: list[int], error: str) -> None:
    _terminal.note(f"specjax: error: {_where(arguments, lines)}: {error}")


def _where(arguments: argparse.Namespace, lines: list[int]) -> str:
    others = f" and {len(lines) - 1} more" if lines[1:] else ""
    return f"{arguments.prompts}, line {lines[0]}{others}"


@contextlib.contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    from rich import console, progress

    class Console(console.Console):
        def show_cursor(self, show: bool = True) -> bool:
            return False  # Ctrl-C ends the process at once, and would leave the cursor hidden.

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    hidden = not sys.stderr.isatty()
    with progress.Progress(
        *columns, console=Console(stderr=True), disable=hidden, speed_estimate_period=600
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)
