"""The turns of `specjax chat`, in one `generate_many` whose prefix cache holds the earlier ones."""

import argparse
import signal
import time
from collections.abc import Iterator
from typing import Any

import jax

import specjax
from specjax._cli import _loading, _streaming, _terminal
from specjax.text import Reply, ReplyParser, Tokenizer
from specjax.text._generate import find_eos

_DIM, _GREEN = "2", "32"  # as a terminal numbers its styles
_ENDINGS = {
    specjax.Status.CANCELLED: "; interrupted",
    specjax.Status.LENGTH: "; stopped at --max-new-tokens",
}
_FULL = specjax.Status.CACHE_FULL, specjax.Status.OUT_OF_PAGES
_REMEDY = "/clear starts a new conversation, and --max-context sets the size."


class Conversation:
    """Loads the model and compiles its programs."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        tokenizer: Tokenizer,
        sampling: dict[str, Any],
        seed: int,
        memory: Any,
    ) -> None:
        self._arguments, self._tokenizer = arguments, tokenizer
        self._model = model = _streaming.load(arguments)
        self._eos = find_eos(model.target, tokenizer, chat=True)
        self._sampling, self._key = _loading.load_sampling(sampling), jax.random.key(seed)
        self._pending: list[specjax.Request] = []
        requests = iter(self._next_request, ...)
        self._completions = model.stream(requests, rows=1, poll_every=1, memory=memory)
        self._turns = 0
        self.clear()
        _terminal.progress("Compiling...")
        # The second time, the prompt comes from the prefix cache.
        prompt = [0] * min(_streaming.PAGE_SIZE + 2, model.context - 1)
        for _ in range(2):
            list(self._run(self._request(prompt, 3, min_new_tokens=3)))

    @property
    def memory(self) -> Any:
        return self._completions.memory

    def clear(self) -> None:
        system = self._arguments.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, text: str) -> None:
        """Shows the answer as it comes. One that is cut short stays in the conversation."""
        messages, context = (
            [*self._messages, {"role": "user", "content": text}],
            self._model.context,
        )
        kwargs = self._arguments.chat_template_kwargs
        prompt = self._tokenizer.encode_chat(messages, chat_template_kwargs=kwargs)
        if len(prompt) >= context:
            size = f"with this message it would hold {len(prompt)} tokens of {context}"
            _terminal.note(f"The context is full: {size}. {_REMEDY}")
            return
        self._turns += 1
        parser = ReplyParser(self._tokenizer, prompt, eos_token_ids=self._eos)
        printer, shown, times = _Printer(), 0, []
        for latest in self._run(self._request(prompt, self._arguments.max_new_tokens or context)):
            for token, drafted in zip(latest.tokens[shown:], latest.drafted[shown:], strict=True):
                printer.show(parser.push(token), drafted and self._arguments.show_drafts)
            if shown < len(latest.tokens):
                shown = len(latest.tokens)
                times.append((shown, time.perf_counter()))
        printer.show(parser.flush(), False)
        _terminal.write("\n")
        if latest.error and latest.status not in _FULL:
            raise RuntimeError(latest.error)
        if latest.tokens:
            self._messages = [*messages, parser.reply.message]
        _terminal.note(self._statistics(len(prompt), latest, times))
        if latest.status in _FULL:
            _terminal.note(f"The context is full. {_REMEDY}")

    def _next_request(self) -> specjax.Request | None:
        return self._pending.pop() if self._pending else None

    def _request(self, prompt: list[int], budget: int, **sampling: Any) -> specjax.Request:
        return specjax.Request(
            prompt,
            min(budget, self._model.context),
            id="turn",
            eos_token_ids=self._eos,
            sampling=specjax.Sampling(**sampling) if sampling else self._sampling,
            key=jax.random.fold_in(self._key, self._turns),
        )

    def _run(self, request: specjax.Request) -> Iterator[specjax.Completion]:
        """Its output so far, up to its end. Ctrl-C cancels it, and raises nothing."""
        before: Any = signal.getsignal(signal.SIGINT)
        if before is signal.default_int_handler:
            signal.signal(signal.SIGINT, lambda *_: self._completions.cancel(request.id))
        try:
            self._pending.append(request)
            for latest in self._completions:
                yield latest
                if latest.status != specjax.Status.RUNNING:
                    return
        finally:
            signal.signal(signal.SIGINT, before)

    def _statistics(
        self, prompt_length: int, last: specjax.Completion, times: list[tuple[int, float]]
    ) -> str:
        """The speed leaves out the first token, which comes from the prefill."""
        new = len(last.tokens)
        line = f"{new} token{'' if new == 1 else 's'}"
        if len(times) > 1:
            rate = (new - times[0][0]) / (times[-1][1] - times[0][1])
            line += f", {rate:.1f} tokens/s, {(new - 1) / last.rounds:.2f} a round"
        line += f"; prompt {prompt_length}, {last.cached_tokens} cached"
        line += f"; context {prompt_length + new} of {self._model.context}"
        return line + _ENDINGS.get(last.status, "")


class _Printer:
    def __init__(self) -> None:
        self._in_reasoning = False

    def show(self, piece: Reply, drafted: bool) -> None:
        colour = [_GREEN] if drafted else []
        if piece.reasoning:
            self._in_reasoning = True
            _terminal.write(piece.reasoning, [_DIM, *colour])
        if piece.content:
            _terminal.write("\n\n" * self._in_reasoning + piece.content, colour)
            self._in_reasoning = False
