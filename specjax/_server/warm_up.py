"""Requests that make a new server compile its programs before any client has to wait for them."""

import json
from typing import Any

from specjax._server.fields import TextBody
from specjax._server.service import Service

_PROMPT_TOKENS = 40  # enough for prompts to share pages


async def warm_up(service: Service) -> None:
    served = service.served
    length = max(1, min(_PROMPT_TOKENS, served.context // 2))
    choices = min(2, service.max_requests)
    plain = {"prompt": [0] * length, "max_tokens": 3, "temperature": 0, "seed": 0}
    # Choices fork from one prefill. Then a prompt comes from the prefix cache, and is scored.
    bodies: list[dict[str, Any]] = [
        {"n": choices, "min_tokens": 3},
        {"echo": True, "logprobs": 1},
    ]
    if served.target.eos_token_ids:  # which a constraint needs
        masked = {"response_format": {"type": "json_object"}}
        bodies += [masked, masked | {"prompt": [1] * length, "n": choices}]
    for body in bodies:
        async for _ in service.answer(TextBody.parse(json.dumps(plain | body).encode())):
            pass
