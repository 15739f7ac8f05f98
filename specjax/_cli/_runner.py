"""Decodes the jobs of a prompts file with continuous batching."""

import argparse
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax

import specjax
from specjax._cli import _constraint, _costs, _loading
from specjax._cli._arguments import DEFAULT_ROWS
from specjax._cli._jobs import Job
from specjax._util.padding import bucket
from specjax.text._answer import Answer
from specjax.text._generate import find_eos
from specjax.text._tokenizer import Tokenizer

_POLL_EVERY = 8  # rounds that a request may run on after a stop string
_SHARED_CAPACITY = 4096  # jobs that need no more than this run together
_KEPT_SCHEMAS = 32

Outcome = dict[str, Any] | str  # the fields of an answer, or why there is none


class Runner:
    """Loads the target and the drafter. `constraint` is the one that the flags ask for."""

    def __init__(
        self, arguments: argparse.Namespace, tokenizer: Tokenizer, constraint: Any, memory: Any
    ) -> None:
        self._arguments, self._tokenizer, self._constraint = arguments, tokenizer, constraint
        self._target = target = _loading.load_target(arguments)
        self._drafter = _loading.load_drafter(
            arguments.drafter, target, arguments.model, revision=arguments.revision
        )
        self._cost = _costs.load(_costs.setup(arguments.model, target))
        self.memory = memory
        self._eos = functools.cache(functools.partial(find_eos, target, tokenizer))
        self._compile = functools.lru_cache(_KEPT_SCHEMAS)(self._try_to_compile)

    def answer(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Gives each job once, as soon as it ends.

        Every row of a batch has the longest job's capacity. So longer jobs run later, in batches of
        their own, where one that does not fit in memory costs the shorter ones nothing.
        """

        def size(job: Job) -> int:
            return max(self._capacity(job), _SHARED_CAPACITY)

        for _, group in itertools.groupby(sorted(jobs, key=size), size):
            left = {job.place: job for job in group}
            try:
                for job, outcome in self._run(list(left.values())):
                    del left[job.place]
                    yield job, outcome
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
                    raise
                longest = max(map(self._capacity, left.values()), default=0)
                problem = (
                    f"out of memory for rows of {longest} tokens;"
                    " lower the budget or --rows, or set --pages"
                )
                yield from ((job, problem) for job in left.values())

    def _run(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        refused: list[tuple[Job, Outcome]] = []

        def requests() -> Iterator[specjax.Request]:
            for job in jobs:
                if isinstance(constraint := self._find_constraint(job), ValueError):
                    refused.append((job, f'"response_format": {constraint}'))
                else:
                    yield self._request(job, constraint)

        pages = self._arguments.pages
        completions = specjax.generate_many(
            self._target if pages is None else self._target.paged(pages=pages),
            self._drafter,
            requests(),
            capacity=max(map(self._capacity, jobs)),
            rows=min(self._arguments.rows or DEFAULT_ROWS, len(jobs)),
            poll_every=_POLL_EVERY,
            cost=self._cost,
            memory=self.memory,
        )
        for completion in completions:
            while refused:
                yield refused.pop(0)
            yield completion.id, self._outcome(completion)
        yield from refused
        self.memory = completions.memory

    def _capacity(self, job: Job) -> int:
        needed = len(job.tokens) + job.settings["max_new_tokens"]
        return min(bucket(needed, 128), self._target.max_context)

    def _find_constraint(self, job: Job) -> Any:
        if job.schema is not None:
            return self._compile(json.dumps(job.schema))
        # A `response_format` of "text" takes the flag's constraint out of the settings.
        asked = job.settings.keys() & {"regex", "json_schema", "grammar"}
        return self._constraint if asked else None

    def _try_to_compile(self, schema: str) -> Any:
        """Returns its error, so that a schema that many lines share fails only once."""
        try:
            return _constraint.compile_schema(schema, self._arguments)
        except ValueError as error:
            return error

    def _request(self, job: Job, constraint: Any) -> specjax.Request:
        settings = job.settings
        return specjax.Request(
            job.tokens,
            min(settings["max_new_tokens"], self._target.max_context),
            id=job,
            eos_token_ids=self._eos(job.is_chat),
            sampling=_loading.load_sampling(settings),
            key=jax.random.key(settings["seed"]) if "seed" in settings else None,
            constraint=constraint,
            until=self._new_answer(job).stops_at if "stop" in settings else None,
        )

    def _new_answer(self, job: Job) -> Answer:
        stops, skip = job.settings.get("stop", ()), job.settings.get("skip_special_tokens", True)
        return Answer(self._tokenizer, stops, job.tokens.tolist(), self._eos(job.is_chat), skip)

    def _outcome(self, completion: specjax.Completion) -> Outcome:
        # Like max_new_tokens, a full context is no error: the text so far is valid.
        if completion.error is not None and completion.status != specjax.Status.CACHE_FULL:
            return completion.error
        answer = self._new_answer(completion.id)
        text = "".join(map(answer.push, completion.tokens)) + answer.flush()
        return {"text": text, "status": completion.status.name, "tokens": completion.tokens}
