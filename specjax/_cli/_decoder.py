"""Decodes one request at a time, and times it with compilation left out."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import specjax
from specjax._cli._run import Difference, Run
from specjax._engine import generate, score
from specjax._engine.host_grammars import Matchers
from specjax.text import Generation
from specjax.text._answer import Answer


@dataclasses.dataclass
class Decoder:
    """A target and a drafter, with what the drafter has learned so far if `carry` is set."""

    target: Any
    drafter: Any
    budget: int
    cost: specjax.Cost | None = None
    adaptive: bool = True
    carry: bool = True
    sampling: specjax.Sampling | None = None
    constraint: Any = None
    eos_token_ids: Sequence[int] | None = None
    memory: Any = None

    def measure(self, prompt: list[int], seed: int = 0) -> Run:
        """Times the prefill, and then the whole compiled decode loop."""
        with compilations() as compiled:
            state, _, prefill_seconds = self._prefill(prompt, seed)
        if compiled:
            # Time it again without compiling. The drafter's memory is from before the first try.
            del state
            state, _, prefill_seconds = self._prefill(prompt, seed)
        run = generate.decode_loop.lower(self.target, self.drafter, state).compile()
        start = time.perf_counter()
        state = jax.block_until_ready(run(self.target, self.drafter, state))
        decode_seconds = time.perf_counter() - start
        return self._finish(prompt, state.result(), prefill_seconds, decode_seconds)

    def stream(
        self,
        prompt: list[int],
        seed: int,
        new_answer: Callable[[], Answer],
        show: Callable[[str], object],
    ) -> Run:
        """Shows the text as it comes. Here the prefill's time includes compilation."""
        state, matchers, prefill_seconds = self._prefill(prompt, seed)
        generation = Generation(self.target, self.drafter, state, [new_answer()], False, matchers)
        decode_seconds, start = 0.0, time.perf_counter()
        for piece in generation:
            decode_seconds += time.perf_counter() - start
            show(piece)  # Not timed: a slow reader can block it.
            start = time.perf_counter()
        decode_seconds += time.perf_counter() - start
        return self._finish(prompt, generation.result(), prefill_seconds, decode_seconds)

    def first_difference(self, prompt: list[int], plain: Run, other: Run) -> Difference | None:
        pairs = enumerate(zip(plain.tokens, other.tokens, strict=False))
        for index, (expected, got) in pairs:
            if expected != got:
                if self.sampling is not None:
                    return Difference(index, expected, got, None)
                logits = score.logits_after(self.target, prompt + plain.tokens[:index])
                return Difference(index, expected, got, float(logits[expected] - logits[got]))
        if plain.tokens != other.tokens:
            raise RuntimeError("speculative and plain decoding stopped at different lengths")
        return None

    def _prefill(
        self, prompt: list[int], seed: int
    ) -> tuple[specjax.State, Matchers | None, float]:
        key = None if self.sampling is None else jax.random.key(seed)
        start = time.perf_counter()
        state, matchers = generate.init_with_matchers(
            self.target,
            self.drafter,
            [prompt],
            # A result is as wide as its budget, however little of it the context can hold.
            max_new_tokens=min(self.budget, self.target.max_context),
            eos_token_ids=self.eos_token_ids,
            sampling=self.sampling,
            key=key,
            constraint=self.constraint,
            graft=self.drafter is not None,  # the plain baseline has no jump-forward either
            memory=self.memory,
            cost=self.cost,
            adaptive=self.adaptive,
        )
        return jax.block_until_ready(state), matchers, time.perf_counter() - start

    def _finish(
        self,
        prompt: list[int],
        result: specjax.Result,
        prefill_seconds: float,
        decode_seconds: float,
    ) -> Run:
        if self.carry:
            self.memory = result.memory
        # Indexed on the host: indexing a JAX array would compile a program of its own.
        status = specjax.Status(np.asarray(result.status)[0])
        # Like max_new_tokens, a full context is no error: the text so far is valid.
        if status != specjax.Status.CACHE_FULL:
            result.raise_for_status()
        tokens = np.asarray(result.tokens)[0, : np.asarray(result.lengths)[0]].tolist()
        rounds = int(np.asarray(result.rounds)[0])
        return Run(len(prompt), tokens, rounds, prefill_seconds, decode_seconds, status.name)


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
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
