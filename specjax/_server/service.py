"""Answers a request, from its body to its response's JSON, without holding up the event loop."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import specjax
from specjax._server.choice import Choice, Delta
from specjax._server.engine import Engine, Job
from specjax._server.errors import ApiError, blaming
from specjax._server.fields import MAX_TOP_LOGPROBS, Body, ChatBody, TextBody
from specjax._server.logprobs import Scored, scored_tokens
from specjax._server.plan import Plan, Served, plan_chat, plan_text
from specjax._server.responses import ChatWriter, Json, TextWriter, count_usage

_KEPT_CONSTRAINTS = 64
_log = logging.getLogger(__name__)


class Service:
    """`max_requests` is the most choices that it holds at once, running or waiting."""

    def __init__(self, served: Served, engine: Engine, max_requests: int) -> None:
        self.served, self.engine = served, engine
        self.max_requests, self._requests = max_requests, 0
        self._constraints: dict[tuple[str, str], Any] = {}  # least recently used first
        # Each kind of slow work has a few threads of its own, so that it delays only its own kind.
        self._planning, self._compiling, self._scoring = map(ThreadPoolExecutor, (2, 2, 1))

    async def answer(self, body: Body) -> AsyncGenerator[Json | None]:
        """None once the request is accepted, then its response or events. Close it to cancel."""
        if body.model not in (None, self.served.name):
            raise ApiError(f"this server has {self.served.name}", "model", 404, "model_not_found")
        began, is_chat = time.perf_counter(), isinstance(body, ChatBody)
        count = body.n * (len(body.prompts) if isinstance(body, TextBody) else 1)
        with self._reserve(count):
            make_plan: Any = plan_chat if is_chat else plan_text
            plan: Plan = await _run(self._planning, make_plan, self.served, body)
            constraint = await self._constraint(plan.constraint) if plan.constraint else None
            echoes = await self._echoes(plan)
            yield None
            writer = (ChatWriter if is_chat else TextWriter)(self.served, plan)
            whole = {index: Delta([], []) for index in range(count)}
            with self._start(plan, constraint) as (choices, changed):
                async for index, delta in self._deltas(plan, choices, changed, echoes):
                    if body.stream:
                        yield writer.response({index: delta})
                    else:
                        whole[index].pieces.extend(delta.pieces)
                        whole[index].scored.extend(delta.scored)
                        whole[index] = whole[index]._replace(finish_reason=delta.finish_reason)
            usage = count_usage(plan, choices)
            _log_usage(usage, time.perf_counter() - began)
            if not body.stream:
                yield writer.response(whole, usage)
            elif body.stream_options.include_usage:
                yield writer.response({}, usage)

    @contextlib.contextmanager
    def _reserve(self, count: int) -> Iterator[None]:
        if count > self.max_requests:
            raise ApiError(f"this server takes at most {self.max_requests} choices at once", "n")
        if self._requests + count > self.max_requests:
            raise ApiError("the queue is full; try again shortly", status=503, code="queue_full")
        self._requests += count
        try:
            yield
        finally:
            self._requests -= count

    async def _constraint(self, key: tuple[str, str]) -> Any:
        if (constraint := self._constraints.pop(key, None)) is None:
            compile_it = functools.partial(
                getattr(specjax.constraints, key[0]),
                name=self.served.path,
                revision=self.served.revision,
                **json.loads(key[1]),
            )
            with blaming("tools" if key[0] == "tool_call" else "response_format"):
                constraint = await _run(self._compiling, compile_it)
        self._constraints[key] = constraint
        if len(self._constraints) > _KEPT_CONSTRAINTS:
            del self._constraints[next(iter(self._constraints))]
        return constraint

    async def _echoes(self, plan: Plan) -> list[list[Scored]]:
        """Each prompt's logprobs, if they are asked for."""
        if not (isinstance(plan.body, TextBody) and plan.body.echo) or plan.top_logprobs is None:
            return []
        return await _run(self._scoring, self._score, plan.prompts, plan.top_logprobs)

    def _score(self, prompts: list[list[int]], k: int) -> list[list[Scored]]:
        # Always as many alternatives, since each number is a program of its own.
        most = min(MAX_TOP_LOGPROBS, self.served.target.vocab_size)
        scores: Any = specjax.score(self.served.target, prompts, logprobs=most)
        rows = zip(prompts, scores.logprobs, scores.top_tokens, scores.top_logprobs, strict=True)
        return [[Scored(row[0][0], None, []), *scored_tokens(*row, k)[1:]] for row in rows]

    @contextlib.contextmanager
    def _start(self, plan: Plan, constraint: Any) -> Iterator[tuple[list[Choice], asyncio.Event]]:
        """The choices, and an event that is set when any has news. Leaving cancels what is left."""
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(changed.set)

        jobs = [Job(request, notify) for request in plan.requests(constraint)]
        choices = [Choice(plan, job) for job in jobs]
        self.engine.submit(jobs)
        try:
            yield choices, changed
        finally:
            for job in jobs:
                self.engine.cancel(job)

    async def _deltas(
        self, plan: Plan, choices: list[Choice], changed: asyncio.Event, echoes: list[list[Scored]]
    ) -> AsyncGenerator[tuple[int, Delta]]:
        # A chat's role has an event to itself: OpenAI's client counts a first one's logprobs twice.
        for index in range(len(choices)) if echoes or isinstance(plan.body, ChatBody) else ():
            yield index, Delta([], echoes[index // plan.body.n] if echoes else [])
        while pending := [(i, choice) for i, choice in enumerate(choices) if not choice.finished]:
            await changed.wait()
            changed.clear()
            for index, choice in pending:
                if delta := choice.advance():
                    if choice.finished:
                        self.engine.cancel(choice.job)
                    yield index, delta


async def _run(threads: ThreadPoolExecutor, function: Any, *arguments: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)


def _log_usage(usage: Json, seconds: float) -> None:
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
    _log.info("%d prompt tokens (%d cached) and %d new in %.2f s", *counts, seconds)
