"""`specjax generate --prompts FILE --output FILE`: answers a file of prompts."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from specjax._cli import _answers, _constraint, _inputs, _prompts, _terminal
from specjax._cli._arguments import DEFAULT_ROWS
from specjax._cli._jobs import Job, digest, parse_job
from specjax.text._answer import Answer, parse_stop_strings
from specjax.text._tokenizer import Tokenizer

_POLL_EVERY = 8  # rounds that a request may run on after a stop string


def run(arguments: argparse.Namespace) -> None:
    if arguments.output is None:
        raise ValueError("--prompts needs --output, the file to write the answers to")
    if arguments.compare:
        raise ValueError("--compare is for a single prompt; for a file, use specjax bench")
    _inputs.check_drafter_name(arguments.drafter)
    lines = _prompts.numbered_lines(arguments.prompts)
    encode = _inputs.PromptEncoder(arguments.model, arguments.raw)
    jobs, tokens = _read_jobs(lines, arguments, encode)
    if not jobs:
        raise ValueError(f"{arguments.prompts} has no line that can be answered")
    if not any("temperature" in job.settings for job in jobs.values()):
        _inputs.check_sampling(arguments)
    constraint = _constraint.load(arguments)

    with _answers.open_answers(arguments.output, jobs) as answers:
        left = [job for job in jobs.values() if job.place not in answers.done]
        if answers.done:
            _terminal.note(f"{arguments.output} already has {len(answers.done)} of {len(jobs)}.")
        if left:
            _answer(left, tokens, encode.tokenizer, constraint, arguments, answers)
    # What failed has no line in the output, so the next run tries it again.
    if failed := len(lines) - len(answers.done):
        raise ValueError(
            f"{failed} of {len(lines)} prompts failed; the rest are answered in {arguments.output}"
        )


def _read_jobs(
    lines: list[tuple[int, str]], arguments: argparse.Namespace, encode: _inputs.PromptEncoder
) -> tuple[dict[int, Job], dict[int, np.ndarray]]:
    """The good lines and their prompts' ids, by place. The bad ones are reported."""
    parse_stop_strings(arguments.stop, encode.tokenizer)  # report a bad flag once, not per line
    shared: dict[str, Any] = {"model": _inputs.model_name(arguments.model)}
    if arguments.quantize:
        shared["quantize"] = arguments.quantize
    if arguments.raw:
        shared["raw"] = True
    if arguments.regex is not None:
        shared["regex"] = arguments.regex
    if arguments.json_schema is not None:
        # The order of its properties is the order of the answer's.
        shared["json_schema"] = digest(repr(_constraint.read_schema(arguments.json_schema)))
    jobs, tokens = {}, {}
    for place, (line, text) in enumerate(lines):
        try:
            job = parse_job(place, line, text, arguments, shared, encode)
            tokens[place] = np.array(encode(job.prompt), np.int32)
            jobs[place] = job
        except ValueError as error:
            _report(arguments, line, str(error))
    return jobs, tokens


def _answer(
    jobs: list[Job],
    tokens: dict[int, np.ndarray],
    tokenizer: Tokenizer,
    constraint: Any,
    arguments: argparse.Namespace,
    answers: _answers.Answers,
) -> None:
    import jax

    import specjax
    from specjax._cli import _costs, _loading
    from specjax._util.padding import bucket

    target = _loading.load_model(arguments.model, arguments.quantize)

    def request(job: Job) -> specjax.Request:
        settings = job.settings
        options: dict[str, Any] = {"id": job, "constraint": constraint}
        if "temperature" in settings:
            values = (settings[name] for name in ("temperature", "top_k", "top_p"))
            options["sampling"] = specjax.Sampling(*values)
            options["key"] = jax.random.key(settings["seed"])
        if "stop" in settings:
            options["until"] = Answer(tokenizer, settings["stop"]).stops_at
        budget = min(settings["max_new_tokens"], target.max_context)
        return specjax.Request(tokens[job.place], budget, **options)

    longest = max(len(tokens[job.place]) + job.settings["max_new_tokens"] for job in jobs)
    completions = specjax.generate_many(
        target if arguments.pages is None else target.paged(pages=arguments.pages),
        _loading.load_drafter(arguments.drafter, target, arguments.model),
        map(request, jobs),
        capacity=min(bucket(longest, 128), target.max_context),
        rows=min(arguments.rows or DEFAULT_ROWS, len(jobs)),
        poll_every=_POLL_EVERY,
        cost=_costs.load(_costs.setup(arguments.model, target), target),
    )
    began, emitted, done = time.perf_counter(), 0, len(answers.done)
    with _progress(done, done + len(jobs)) as advance:
        for completion in completions:
            job, status = completion.id, completion.status
            advance()
            # Like max_new_tokens, a full context is no error: the text so far is valid.
            if completion.error is not None and status != specjax.Status.CACHE_FULL:
                _report(arguments, job.line, completion.error)
                continue
            answer = Answer(tokenizer, job.settings.get("stop", ()))
            text = "".join(map(answer.push, completion.tokens)) + answer.flush()
            answers.add(job, text=text, status=status.name, tokens=completion.tokens)
            emitted += len(completion.tokens)
    seconds = time.perf_counter() - began
    _terminal.note(f"{len(answers.done) - done} answered: {emitted} tokens in {seconds:.1f} s")


def _report(arguments: argparse.Namespace, line: int, error: str) -> None:
    _terminal.note(f"specjax: error: {arguments.prompts}, line {line}: {error}")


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
