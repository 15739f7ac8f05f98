"""Starts requests from strings or chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax._engine.generate import init, refuse_bitmask, run
from specjax._protocols import Drafter, Target
from specjax._state.state import State
from specjax.text._answer import parse_batch_stops
from specjax.text._chat_template import Message, is_chat
from specjax.text._generation import Generation
from specjax.text._tokenizer import Tokenizer

Prompt = str | Sequence[Message]


def generate(
    target: Target,
    drafter: Drafter | None,
    tokenizer: Tokenizer,
    prompts: Prompt | Sequence[Prompt],
    *,
    stop: str | Sequence[str] | Sequence[Sequence[str]] = (),
    **options: Any,
) -> Generation:
    """Decodes every request to its end. It takes `stream`'s arguments.

    With no stop strings it is one compiled loop, like `specjax.generate`.
    """
    state, stops = _start(target, drafter, tokenizer, prompts, stop, options)
    if not any(stops):
        state = run(target, drafter, state)
    generation = Generation(target, drafter, tokenizer, state, stops, _is_batch(prompts))
    for _ in generation:
        pass
    return generation


def stream(
    target: Target,
    drafter: Drafter | None,
    tokenizer: Tokenizer,
    prompts: Prompt | Sequence[Prompt],
    *,
    stop: str | Sequence[str] | Sequence[Sequence[str]] = (),
    **options: Any,
) -> Generation:
    """Prefills the prompts, and returns an iterator over the text as it is decoded.

    Args:
        target: the model whose output is wanted.
        drafter: a drafter, or None for plain decoding.
        tokenizer: the target's.
        prompts: a string, which is continued as it is; a list of `{"role": ..., "content": ...}`
            messages, which goes through the chat template; or a list of either, for a batch.
        stop: strings that end any request in whose output they appear. They are not shown.
            Or a list of such strings for each request.
        options: for `specjax.init`, which needs `max_new_tokens`.
    """
    state, stops = _start(target, drafter, tokenizer, prompts, stop, options)
    return Generation(target, drafter, tokenizer, state, stops, _is_batch(prompts))


def _start(
    target: Target,
    drafter: Drafter | None,
    tokenizer: Tokenizer,
    prompts: Any,
    stop: Any,
    options: dict[str, Any],
) -> tuple[State, list[tuple[str, ...]]]:
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(f"tokenizer must be a specjax.text.Tokenizer, got {type(tokenizer)}")
    refuse_bitmask(options)
    batch = prompts if _is_batch(prompts) else [prompts]
    if not batch:
        raise ValueError("prompts must not be an empty list")
    stops = parse_batch_stops(stop, len(batch), tokenizer)
    return init(target, drafter, [_encode(tokenizer, prompt) for prompt in batch], **options), stops


def _is_batch(prompts: Any) -> bool:
    return isinstance(prompts, list | tuple) and not any(isinstance(p, Mapping) for p in prompts)


def _encode(tokenizer: Tokenizer, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    if is_chat(prompt):
        return tokenizer.encode_chat(prompt)
    raise TypeError(
        'a prompt must be a string or a list of {"role": ..., "content": ...} messages,'
        f" got {prompt!r:.80}"
    )
