"""Decodes one request at a time, and times it with compilation left out."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import specjax
from specjax import _generate, _score
from specjax._cli._run import Difference, Run


@dataclasses.dataclass
class Decoder:
    """A target and a drafter, with what the drafter has learned so far if `carry` is set."""

    target: Any
    drafter: Any
    budget: int
    cost: specjax.Cost | None = None
    adaptive: bool = True
    carry: bool = True
    _memory: Any = None

    def measure(self, prompt: list[int]) -> Run:
        """Runs the prompt, then the whole compiled loop, timing each."""
        with _compilations() as compiled:
            state, prefill_seconds = self._prefill(prompt)
        if compiled:
            # This starts from the same memory, so the drafter has not seen the prompt before.
            del state
            state, prefill_seconds = self._prefill(prompt)
        run = _generate.run.lower(self.target, self.drafter, state).compile()
        start = time.perf_counter()
        state = jax.block_until_ready(run(self.target, self.drafter, state))
        return self._finish(prompt, state, prefill_seconds, time.perf_counter() - start)

    def stream(self, prompt: list[int], emit: Callable[[int], object]) -> Run:
        """Hands over each token as it comes. Here the prefill's time includes compilation."""
        state, prefill_seconds = self._prefill(prompt)
        for token in _new_tokens(state, prompt):
            emit(token)
        decode_seconds = 0.0
        if _running(state):
            step = _generate.jitted_step.lower(self.target, self.drafter, state).compile()
        while _running(state):
            start = time.perf_counter()
            state, info = step(self.target, self.drafter, state)
            tokens, count = jax.device_get((info.tokens, info.count))
            decode_seconds += time.perf_counter() - start
            for token in tokens[0, : count[0]].tolist():
                emit(token)
        return self._finish(prompt, state, prefill_seconds, decode_seconds)

    def first_difference(self, prompt: list[int], plain: Run, other: Run) -> Difference | None:
        pairs = enumerate(zip(plain.tokens, other.tokens, strict=False))
        for index, (expected, got) in pairs:
            if expected != got:
                logits = _score.logits_after(self.target, prompt + plain.tokens[:index])
                return Difference(index, expected, got, float(logits[expected] - logits[got]))
        if plain.tokens != other.tokens:
            raise RuntimeError("speculative and plain decoding stopped at different lengths")
        return None

    def _prefill(self, prompt: list[int]) -> tuple[specjax.State, float]:
        start = time.perf_counter()
        state = specjax.init(
            self.target,
            self.drafter,
            [prompt],
            # A result is as wide as its budget, however little of it the context can hold.
            max_new_tokens=min(self.budget, self.target.max_context),
            memory=self._memory,
            cost=self.cost,
            adaptive=self.adaptive,
        )
        return jax.block_until_ready(state), time.perf_counter() - start

    def _finish(
        self, prompt: list[int], state: specjax.State, prefill_seconds: float, decode_seconds: float
    ) -> Run:
        result = state.result()
        if self.carry:
            self._memory = result.memory
        status = specjax.Status(np.asarray(result.status)[0])
        # A full context ends an answer as a spent budget does, and the text so far is good.
        if status != specjax.Status.CACHE_FULL:
            result.raise_for_status()
        tokens, rounds = _new_tokens(state, prompt), int(np.asarray(result.rounds)[0])
        return Run(len(prompt), tokens, rounds, prefill_seconds, decode_seconds, status.name)


# These two index on the host: indexing a JAX array would compile a program of its own.
def _running(state: specjax.State) -> bool:
    return np.asarray(state.status)[0] == specjax.Status.RUNNING


def _new_tokens(state: specjax.State, prompt: list[int]) -> list[int]:
    return np.asarray(state.text)[0, len(prompt) : np.asarray(state.lengths)[0]].tolist()


@contextlib.contextmanager
def _compilations() -> Iterator[list[str]]:
    """Collects JAX's reports of tracing, lowering and compiling."""
    events = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
