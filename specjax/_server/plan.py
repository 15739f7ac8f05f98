"""From a checked body to what the library needs: token ids, options and a constraint."""

import dataclasses
import functools
import json
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

import specjax
from specjax import text
from specjax._server.errors import ApiError, blaming
from specjax._server.fields import Body, ChatBody, TextBody

# Far more than any text has. A longer prompt is refused without the time that tokenizing takes.
_CHARACTERS_PER_TOKEN = 32
_MAX_LOGPROBS = 1 << 20  # in one response, which is built in memory
_LEAST_TEMPERATURE, _LEAST_TOP_P = 1e-5, 1e-30  # below which float32 fails
_SAMPLING = "temperature", "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


@dataclasses.dataclass(frozen=True)
class Served:
    """The model that the server has."""

    name: str  # for clients
    path: str  # the hub id, folder or file, with its `revision`
    revision: str | None
    target: Any
    tokenizer: text.Tokenizer
    context: int
    sampling: dict[str, Any]  # the defaults, as arguments of `Sampling`


@dataclasses.dataclass(frozen=True)
class Plan:
    """Each prompt gets `body.n` choices."""

    body: Body
    prompts: list[list[int]]
    max_tokens: int
    top_logprobs: int | None  # None for no logprobs at all
    eos_token_ids: list[int]
    sampling: specjax.Sampling
    new_parser: Callable[[list[int]], text.ReplyParser]
    # The name of a function in `specjax.constraints`, and its arguments as JSON, to cache it by.
    constraint: tuple[str, str] | None
    one_call: bool = False  # whether the answer ends at its first tool call

    def requests(self, constraint: Any) -> list[specjax.Request]:
        seed = secrets.randbits(64) if self.body.seed is None else self.body.seed
        # A raw key needs no call to the busy device. The first choice's is `jax.random.key(seed)`.
        words = [[((seed >> 32) + i) % 2**32, seed % 2**32] for i in range(self.body.n)]
        options: dict[str, Any] = {"eos_token_ids": self.eos_token_ids, "sampling": self.sampling}
        return [
            specjax.Request(prompt, self.max_tokens, key=key, constraint=constraint, **options)
            for prompt in self.prompts
            for key in np.array(words, np.uint32)
        ]


def plan_text(served: Served, body: TextBody) -> Plan:
    prompts = []
    for prompt in body.prompts:
        if isinstance(prompt, str):
            _check_characters(served, prompt, "prompt")
            with blaming("prompt"):
                prompt = served.tokenizer.encode(prompt)
        _check_tokens(served, prompt, body.max_tokens, "prompt")
        prompts.append(prompt)
    eos = [*served.target.eos_token_ids]
    return _plan(served, body, prompts, body.max_tokens, body.logprobs, eos, raw=True)


def plan_chat(served: Served, body: ChatBody) -> Plan:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("it needs logprobs to be true", "top_logprobs")
    if body.add_generation_prompt == body.continue_final_message:
        raise ApiError("it must be the opposite of continue_final_message", "add_generation_prompt")
    budgets = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(budgets) > 1:
        raise ApiError("it differs from max_completion_tokens", "max_tokens")
    for i, message in enumerate(body.messages):
        for name in ("audio", "function_call"):
            if message.get(name) is not None:
                raise ApiError("this field is not implemented", f"messages.{i}.{name}")

    tools, required = body.callable_tools
    shown = body.tools if tools else None
    with blaming("tools"):
        text.ReplyParser(served.tokenizer, (), tools=shown)
    whole = json.dumps([body.messages, shown, body.chat_template_kwargs], ensure_ascii=False)
    _check_characters(served, whole, "messages")
    with blaming("messages"):
        prompt = served.tokenizer.encode_chat(
            body.messages,
            tools=shown,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
        )
    top = body.top_logprobs if body.logprobs else None
    most = served.context if top is None else _MAX_LOGPROBS // (body.n * (1 + top))
    max_tokens = next((budget for budget in budgets if budget is not None), most)
    _check_tokens(served, prompt, max_tokens, "messages")

    eos = [*served.target.eos_token_ids, *served.tokenizer.eos_token_ids]
    plan = _plan(served, body, [prompt], max_tokens, top, eos, tools=tools)
    is_strict = any(tool.get("function", tool).get("strict") for tool in tools)
    if tools and (required or is_strict or plan.constraint or len(tools) < len(body.tools)):
        options = {"tools": tools, "required": required, "parallel": body.allows_parallel_calls}
        options["answer_schema"] = None if required else body.answer_schema
        return dataclasses.replace(plan, constraint=("tool_call", json.dumps(options)))
    return dataclasses.replace(plan, one_call=not body.allows_parallel_calls)


def _plan(
    served: Served,
    body: Body,
    prompts: list[list[int]],
    max_tokens: int,
    top_logprobs: int | None,
    eos: list[int],
    **parsing: Any,
) -> Plan:
    max_tokens, vocab_size = min(max_tokens, served.context), served.target.vocab_size
    if top_logprobs is not None:
        echoed = sum(map(len, prompts)) if isinstance(body, TextBody) and body.echo else 0
        if body.n * (echoed + len(prompts) * max_tokens) * (1 + top_logprobs) > _MAX_LOGPROBS:
            limit = f"a response may hold at most {_MAX_LOGPROBS:,} of them"
            raise ApiError(f"{limit}; lower n or max_tokens", "logprobs")
    eos = [] if body.ignore_eos else [token for token in dict.fromkeys(eos) if token < vocab_size]
    new_parser: Any = functools.partial(
        text.ReplyParser,
        served.tokenizer,
        stop=body.stop,
        eos_token_ids=eos,
        skip_special_tokens=body.skip_special_tokens,
        **parsing,
    )
    with blaming("stop"):
        new_parser(())
    constraint = None
    if (schema := body.answer_schema) is not None:
        constraint = "json_schema", json.dumps({"schema": schema, "on_host": True})
    sampling = _sampling(served, body)
    return Plan(body, prompts, max_tokens, top_logprobs, eos, sampling, new_parser, constraint)


def _sampling(served: Served, body: Body) -> specjax.Sampling:
    options = served.sampling | body.model_dump(
        include={*_SAMPLING, *_PENALTIES}, exclude_none=True
    )
    if options["temperature"] < _LEAST_TEMPERATURE:
        options["temperature"] = 0.0
    options["top_k"] = max(options.get("top_k", 0), 0)
    options["top_p"] = max(options.get("top_p", 1.0), _LEAST_TOP_P)
    if body.logit_bias:
        tokens = [*map(int, body.logit_bias)]
        _check_ids(served, tokens, "logit_bias")
        options["logit_bias"] = np.zeros(served.target.vocab_size, np.float32)
        options["logit_bias"][tokens] = [*body.logit_bias.values()]
    return specjax.Sampling(**options, min_new_tokens=body.min_tokens)


def _check_characters(served: Served, prompt: str, param: str) -> None:
    if len(prompt) > _CHARACTERS_PER_TOKEN * served.context:
        raise _too_long(served, f"{len(prompt)} characters", param)


def _check_tokens(served: Served, prompt: list[int], max_tokens: int, param: str) -> None:
    if not prompt:
        raise ApiError("it is empty, and this model has no BOS token to start from", param)
    if len(prompt) + min(max_tokens, 1) > served.context:
        raise _too_long(served, f"{len(prompt)} tokens", param)
    _check_ids(served, prompt, param)


def _check_ids(served: Served, tokens: list[int], param: str) -> None:
    if min(tokens) < 0 or max(tokens) >= served.target.vocab_size:
        raise ApiError(f"a token id must be from 0 to {served.target.vocab_size - 1}", param)


def _too_long(served: Served, size: str, param: str) -> ApiError:
    # Clients look for this code, or for the words "maximum context length".
    limit = f"the maximum context length is {served.context} tokens, answer included"
    return ApiError(f"the prompt has {size}, and {limit}", param, code="context_length_exceeded")
