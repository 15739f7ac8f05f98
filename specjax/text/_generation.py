"""Runs requests round by round, and turns their tokens into text."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specjax._engine.generate import jitted_step
from specjax._engine.host_grammars import Matchers, compile_round, step_with_matchers
from specjax._engine.prefix_cache import PrefixStore
from specjax._protocols import Drafter, Target
from specjax._sharding.mesh import to_host
from specjax._state.outputs import Result
from specjax._state.state import State, finish
from specjax._status import Status
from specjax._util.signals import run_uninterrupted
from specjax.text._answer import Answer
from specjax.text._reply import Reply, join
from specjax.text._reply_parser import ReplyParser


class Generation:
    """An iterator that runs rounds and gives their new text. Get one from `generate` or `stream`.

    A piece is a string for one prompt. For a batch it is a list of one string for each request,
    of which some may be empty. Iterating again goes on where the last loop left off, even
    after Ctrl-C.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        state: State,
        answers: Sequence[Answer],
        batched: bool,
        matchers: Matchers | None = None,
        store: PrefixStore | None = None,
        new_parser: Callable[[int], ReplyParser] | None = None,
    ) -> None:
        self._target, self._drafter, self._state, self._batched = target, drafter, state, batched
        self._first = np.array(to_host(state.requests.prompt_lengths))
        self._accepted = np.zeros(state.progress.accepted_by_depth.shape, np.int32)
        self._answers, self._store = answers, store
        self._pieces: list[list[str]] = []
        self._given = 0
        # Replies are parsed only on demand, since a format of tool calls may be unknown.
        self._new_parser, self._replies = new_parser, list[list[Reply]]()
        self._replies_given, self._parsed = 0, [0] * len(answers)
        text = to_host(state.text)
        self._append_tokens([row[first:] for row, first in zip(text, self._first, strict=True)])
        self._step: Callable[..., Any]
        # Compile now rather than in the first round, so that text flows evenly once it begins.
        if self._running and matchers:
            compile_round(target, drafter, self._state)
            self._step = functools.partial(step_with_matchers, matchers=matchers)
        elif self._running:
            self._step = jitted_step.lower(target, drafter, self._state).compile()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        while self._given == len(self._pieces):
            if not self._running:
                raise StopIteration
            run_uninterrupted(self._run_round)
        piece = self._unbatch(self._pieces[self._given])
        self._given += 1  # No call may follow: Python raises a pending interrupt after each.
        return piece

    @property
    def text(self) -> Any:
        """The text so far: a string for one prompt, a list of strings for a batch."""
        rows = range(len(self._answers))
        return self._unbatch(["".join(piece[row] for piece in self._pieces) for row in rows])

    @property
    def reply(self) -> Any:
        """The `Reply` so far, with its reasoning and tool calls apart; for a batch, a list."""
        run_uninterrupted(self._parse)
        return self._unbatch([parser.reply for parser in self._parsers])

    def replies(self) -> Iterator[Any]:
        """Runs rounds as iterating does, and gives the pieces of `reply` in place of the text's."""
        while True:
            run_uninterrupted(self._parse)
            if self._replies_given < len(self._replies):
                self._replies_given += 1
                yield self._unbatch(self._replies[self._replies_given - 1])
            elif self._running:
                run_uninterrupted(self._run_round)
            else:
                return

    def result(self) -> Result:
        """The tokens so far, with a batch axis even for one prompt.

        They end with the token that completed a stop string, as do logprobs and accepted drafts.
        """
        state, answers = self._state, self._answers
        # A round may have run on past a stop string, even to an EOS or to the end of the budget.
        lengths = self._first + np.array([len(answer.tokens) for answer in answers], np.int32)
        status = np.array(to_host(state.status))
        for row, answer in enumerate(answers):
            if answer.stopped:
                status[row] = Status.EOS if answer.at_eos else Status.STOP
        lengths, status, accepted = jax.device_put((lengths, status, self._accepted.copy()))
        state = dataclasses.replace(state, lengths=lengths, status=status)
        return state.with_progress(accepted_by_depth=accepted).result()

    @functools.cached_property
    def _parsers(self) -> list[ReplyParser]:
        assert self._new_parser is not None
        return [*map(self._new_parser, range(len(self._answers)))]

    def _parse(self) -> None:
        """Gives each parser the tokens that it has not seen."""
        pieces = []
        for row, (parser, answer) in enumerate(zip(self._parsers, self._answers, strict=True)):
            new = [*map(parser.push, answer.tokens[self._parsed[row] :])]
            pieces.append(join([*new, parser.flush()] if self._ended[row] else new))
            self._parsed[row] = len(answer.tokens)
        if any(pieces):
            self._replies.append(pieces)

    def _run_round(self) -> None:
        self._state, info = self._step(self._target, self._drafter, self._state)
        self._append_tokens(list(to_host(info.tokens)))

    def _append_tokens(self, tokens: Sequence[np.ndarray]) -> None:
        """Reads each request's new tokens, padded with -1, and ends those that hit a stop."""
        status, accepted = to_host((self._state.status, self._state.progress.accepted_by_depth))
        running, piece = status == Status.RUNNING, []
        for row, (answer, new) in enumerate(zip(self._answers, tokens, strict=True)):
            before = len(answer.tokens)
            text = "".join(map(answer.push, new[new >= 0].tolist()))
            piece.append(text if running[row] else text + answer.flush())
            # Drafts accepted after a stop string do not count.
            taken = len(answer.tokens) - before
            self._accepted[row, :taken] = accepted[row, :taken]
        if any(piece):
            self._pieces.append(piece)
        stopped = running & np.array([answer.stopped for answer in self._answers])
        if stopped.any():
            self._state = finish(self._state, stopped, status=Status.STOP)
        self._ended = stopped | ~running
        self._running = not self._ended.all()
        if self._store is not None:
            self._store.track(self._state, ended=not self._running)

    def _unbatch(self, parts: list[Any]) -> Any:
        return list(parts) if self._batched else parts[0]
