"""A response's JSON, whole or as events, for each of the two endpoints."""

import time
import uuid
from typing import Any

from specjax._server.choice import Choice, Delta
from specjax._server.fields import TextBody
from specjax._server.logprobs import TextLogprobs, chat_logprobs
from specjax._server.plan import Plan, Served

Json = dict[str, Any]


class Writer:
    """For one response. It is given each choice's deltas in order, or one that joins them all."""

    _ID: str
    _OBJECTS: tuple[str, str]  # whole, and as an event

    def __init__(self, served: Served, plan: Plan) -> None:
        self._tokenizer, self._plan = served.tokenizer, plan
        self._head = {
            "id": f"{self._ID}-{uuid.uuid4().hex}",
            "object": self._OBJECTS[plan.body.stream],
            "created": int(time.time()),
            "model": served.name,
        }

    def response(self, deltas: dict[int, Delta], usage: Json | None = None) -> Json:
        choices = [
            {"index": index, **self._fields(index, delta), "finish_reason": delta.finish_reason}
            for index, delta in deltas.items()
        ]
        return self._head | {"choices": choices, "usage": usage}

    def _fields(self, index: int, delta: Delta) -> Json:
        raise NotImplementedError


class ChatWriter(Writer):
    _ID, _OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, plan: Plan) -> None:
        super().__init__(served, plan)
        self._calls: dict[int, int] = {}  # how many each choice that has begun has sent

    def _fields(self, index: int, delta: Delta) -> Json:
        plan, pieces = self._plan, delta.pieces
        calls = [call for piece in pieces for call in piece.message.get("tool_calls", ())]
        reasoning = "".join(piece.reasoning for piece in pieces)
        content = "".join(piece.content for piece in pieces)
        # Clients read one name for the reasoning or the other.
        parts = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning}
        message: Json = {name: part for name, part in parts.items() if part}
        logprobs = None
        if plan.top_logprobs is not None:
            shown = [each for each in delta.scored if each.token not in plan.eos_token_ids]
            logprobs = chat_logprobs(self._tokenizer, shown)
        if not plan.body.stream:
            empty = {"role": "assistant", "content": None if calls else "", "refusal": None}
            message |= {"tool_calls": calls} if calls else {}
            return {"message": empty | message, "logprobs": logprobs}
        if index not in self._calls:
            message, self._calls[index] = {"role": "assistant", "content": ""} | message, 0
        if calls:
            numbered = enumerate(calls, self._calls[index])
            message["tool_calls"] = [{"index": number, **call} for number, call in numbered]
            self._calls[index] += len(calls)
        return {"delta": message, "logprobs": logprobs}


class TextWriter(Writer):
    _ID, _OBJECTS = "cmpl", ("text_completion", "text_completion")

    def __init__(self, served: Served, plan: Plan) -> None:
        super().__init__(served, plan)
        body = plan.body
        assert isinstance(body, TextBody)
        self._echo, self._prompts = body.echo, body.prompts
        self._logprobs: dict[int, TextLogprobs] = {}  # of each choice that has begun

    def _fields(self, index: int, delta: Delta) -> Json:
        text, scores = "".join(p.content for p in delta.pieces), self._plan.top_logprobs is not None
        if index not in self._logprobs and (self._echo or scores):
            number = index // self._plan.body.n
            tokens, prompt = self._plan.prompts[number], self._prompts[number]
            if not isinstance(prompt, str):
                prompt = self._tokenizer.decode(tokens, skip_special_tokens=False)
            echoed = tokens if self._echo and scores else ()
            self._logprobs[index] = TextLogprobs(self._tokenizer, echoed, len(prompt))
            text = prompt + text if self._echo else text
        return {"text": text, "logprobs": self._logprobs[index](delta.scored) if scores else None}


def count_usage(plan: Plan, choices: list[Choice]) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt, new = sum(map(len, plan.prompts)), sum(choice.tokens for choice in choices)
    firsts = (choice.job.latest for choice in choices[:: plan.body.n])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts if c)},
    }
