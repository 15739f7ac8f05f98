"""A tool call, its result and the answer, through OpenAI's client and `specjax serve`.

specjax serve --model HuggingFaceTB/SmolLM3-3B --quantize q4_0
python examples/tool_exchange.py
"""

import argparse
import json
from typing import Any

import openai

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}


def get_weather(city: str) -> dict[str, Any]:
    return {"city": city, "celsius": -7, "sky": "light snow"}  # made up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--think", action="store_true")
    arguments = parser.parse_args()
    client = openai.OpenAI(base_url=arguments.url, api_key=arguments.api_key)
    model = client.models.list().data[0].id
    chat: list[Any] = [{"role": "user", "content": "What is the weather in Oslo right now?"}]

    for _ in range(4):
        response = client.chat.completions.create(
            model=model,
            messages=chat,
            tools=[{"type": "function", "function": WEATHER}],
            temperature=0,
            extra_body={"chat_template_kwargs": {"enable_thinking": arguments.think}},
        )
        message = response.choices[0].message
        print(message.to_json(), response.usage.to_json(indent=None), sep="\n")
        if not message.tool_calls:
            return
        chat.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            chat.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


if __name__ == "__main__":
    main()
