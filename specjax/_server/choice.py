"""One choice of a response: reads its job's tokens as they come, and decides where it ends."""

import dataclasses
from typing import NamedTuple

import specjax
from specjax._server.engine import Job
from specjax._server.errors import ApiError
from specjax._server.logprobs import Scored, scored_tokens
from specjax._server.plan import Plan
from specjax.text import Reply

_OUT_OF_ROOM = specjax.Status.LENGTH, specjax.Status.CACHE_FULL, specjax.Status.OUT_OF_PAGES
_CLIENTS_FAULTS = specjax.Status.INVALID_INPUT, specjax.Status.DEAD_END


class Delta(NamedTuple):
    """What a choice has gained."""

    pieces: list[Reply]
    scored: list[Scored]
    finish_reason: str | None = None


class Choice:
    """`tokens` is how many it has taken. Its job may run past a stop string until cancelled."""

    def __init__(self, plan: Plan, job: Job) -> None:
        self.job, self.tokens, self.finished = job, 0, False
        self._plan, self._parser = plan, plan.new_parser(job.request.prompt)
        self._has_calls = False

    def advance(self) -> Delta | None:
        """None if there is nothing new."""
        if self.job.failed:
            raise ApiError("the model failed; the server's log has the cause", status=500)
        if (latest := self.job.latest) is None:
            return None
        first, pieces = self.tokens, []
        while self.tokens < len(latest.tokens) and not self._is_stopped:
            pieces.append(self._parser.push(latest.tokens[self.tokens]))
            self._has_calls |= bool(pieces[-1].tool_calls)
            self.tokens += 1
        self.finished = self._is_stopped or latest.status != specjax.Status.RUNNING
        if self.finished:
            pieces.append(self._parser.flush())
            self._has_calls |= bool(pieces[-1].tool_calls)
        pieces = [*filter(None, pieces)]
        if self._plan.one_call:  # Some formats give several at once.
            pieces = [dataclasses.replace(p, tool_calls=p.tool_calls[:1]) for p in pieces]
        delta = Delta(pieces, self._scored(latest, first), self._finish_reason(latest))
        return delta if any(delta) else None

    @property
    def _is_stopped(self) -> bool:
        return self._parser.stopped or (self._plan.one_call and self._has_calls)

    def _scored(self, latest: specjax.Completion, first: int) -> list[Scored]:
        if (k := self._plan.top_logprobs) is None or first == self.tokens:
            return []
        arrays = latest.logprobs, latest.top_tokens, latest.top_logprobs
        own, top_tokens, top = (x[first:] for x in arrays if x is not None)
        return scored_tokens(latest.tokens[first : self.tokens], own, top_tokens, top, k)

    def _finish_reason(self, latest: specjax.Completion) -> str | None:
        if not self.finished:
            return None
        if self._is_stopped:
            return "tool_calls" if self._has_calls else "stop"
        if latest.status in _OUT_OF_ROOM:
            return "length"
        raise ApiError(str(latest.error), status=400 if latest.status in _CLIENTS_FAULTS else 500)
