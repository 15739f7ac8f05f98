"""Starts requests from strings or chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specjax import _targets
from specjax._engine.generate import init_with_matchers, refuse_bitmask, run
from specjax._engine.prefix_cache import store_of
from specjax._engine.requests import parse_eos
from specjax._protocols import Drafter, Target
from specjax.text._answer import Answer, parse_batch_stops
from specjax.text._generation import Generation
from specjax.text._messages import Message, is_chat, is_message
from specjax.text._reply_parser import ReplyParser
from specjax.text._tokenizer import Tokenizer

Prompt = str | Sequence[Message]


class Encoded(NamedTuple):
    tokens: list[int]
    is_chat: bool


class _Reading(NamedTuple):
    """How tokens become text and replies."""

    stop: Any
    tools: Any
    skip_special_tokens: bool
    batched: bool


def generate(
    target: Target,
    drafter: Drafter | None,
    tokenizer: Tokenizer,
    prompts: Prompt | Sequence[Prompt],
    *,
    stop: str | Sequence[str] | Sequence[Sequence[str]] = (),
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    skip_special_tokens: bool = True,
    **options: Any,
) -> Generation:
    """Decodes every request to its end. It takes `stream`'s arguments.

    With no stop strings and no grammar it runs `specjax.generate`'s compiled loop.
    """
    batch = _encode(tokenizer, prompts, tools, chat_template_kwargs, continue_final_message)
    reading = _Reading(stop, tools, skip_special_tokens, _is_batch(prompts))
    generation = _start(target, drafter, tokenizer, batch, reading, options, to_end=True)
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
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    skip_special_tokens: bool = True,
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
        tools: for every chat, as in `Tokenizer.encode_chat`.
        chat_template_kwargs: likewise.
        continue_final_message: likewise.
        skip_special_tokens: whether special tokens are left out of the text. The EOS always is.
        options: for `specjax.init`, which needs `max_new_tokens`. Unless they have
            `eos_token_ids`, a chat ends at the tokenizer's as well as at the target's.
    """
    batch = _encode(tokenizer, prompts, tools, chat_template_kwargs, continue_final_message)
    reading = _Reading(stop, tools, skip_special_tokens, _is_batch(prompts))
    return _start(target, drafter, tokenizer, batch, reading, options, to_end=False)


def find_eos(target: Target, tokenizer: Tokenizer, chat: bool, given: Any = None) -> list[int]:
    """The ids that end a request: those given, or else the target's and a chat's end of turn."""
    _targets.require_target("target", target)
    vocab_size = _targets.vocab_size(target)
    ids = parse_eos(given, target, vocab_size).tolist()
    ids += tokenizer.eos_token_ids if chat and given is None else ()
    return [token for token in dict.fromkeys(ids) if 0 <= token < vocab_size]


def _start(
    target: Target,
    drafter: Drafter | None,
    tokenizer: Tokenizer,
    batch: list[Encoded],
    reading: _Reading,
    options: dict[str, Any],
    to_end: bool,
) -> Generation:
    """Prefills. If `to_end`, it also runs the rounds, unless they need the host."""
    refuse_bitmask(options)
    stops, given = parse_batch_stops(reading.stop, len(batch)), options.get("eos_token_ids")
    eos = {chat: find_eos(target, tokenizer, chat, given) for chat in {p.is_chat for p in batch}}
    answers = [
        Answer(tokenizer, own, prompt.tokens, eos[prompt.is_chat], reading.skip_special_tokens)
        for prompt, own in zip(batch, stops, strict=True)
    ]
    # A batch shares its EOS ids. Beside bare text, a chat's further ones are matched on the host.
    options["eos_token_ids"] = shared = min(eos.values(), key=len)
    state, matchers = init_with_matchers(target, drafter, [p.tokens for p in batch], **options)
    on_host = matchers or any(stops) or any(ids != shared for ids in eos.values())
    store = store_of(options.get("prefix_cache"))
    if to_end and not on_host:
        state = run(target, drafter, state)

    def new_parser(row: int) -> ReplyParser:
        tokens, chat = batch[row]
        return ReplyParser(
            tokenizer,
            tokens,
            tools=reading.tools if chat else None,
            stop=stops[row],
            eos_token_ids=eos[chat],
            skip_special_tokens=reading.skip_special_tokens,
            raw=not chat,
        )

    return Generation(target, drafter, state, answers, reading.batched, matchers, store, new_parser)


def _is_batch(prompts: Any) -> bool:
    return isinstance(prompts, list | tuple) and not any(map(is_message, prompts))


def _encode(
    tokenizer: Tokenizer, prompts: Any, tools: Any, kwargs: Any, continue_final_message: bool
) -> list[Encoded]:
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(f"tokenizer must be a specjax.text.Tokenizer, got {type(tokenizer)}")
    batch = prompts if _is_batch(prompts) else [prompts]
    if not batch:
        raise ValueError("prompts must not be an empty list")
    options = {
        "tools": tools,
        "chat_template_kwargs": kwargs,
        "continue_final_message": continue_final_message,
    }
    given = [name for name, value in options.items() if value]
    if given and all(isinstance(prompt, str) for prompt in batch):
        raise ValueError(f"{given[0]} needs a list of messages; a string is continued as it is")

    def encode(prompt: Any) -> Encoded:
        if isinstance(prompt, str):
            return Encoded(tokenizer.encode(prompt), is_chat=False)
        if is_chat(prompt):
            return Encoded(tokenizer.encode_chat(prompt, **options), is_chat=True)
        raise TypeError(
            'a prompt must be a string or a list of {"role": ..., "content": ...} messages,'
            f" got {prompt!r:.80}"
        )

    return [encode(prompt) for prompt in batch]
