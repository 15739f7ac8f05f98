"""`Recycle` over plain decoding on tool calls, which repeat much of their prompt.

    python benchmarks/tool_calls.py MODEL

Thinking is off, the tables are carried from one request to the next, and prefill is left out.
"""

import argparse

import numpy as np
from batches import race

from specjax import drafters, models, text

TOOLS = {
    "get_weather": ("The weather in a city.", "city", "unit"),
    "send_email": ("Sends an email.", "to", "subject", "body"),
    "write_file": ("Saves a text file.", "path", "content"),
}
REQUESTS = (
    "What is the weather in Oslo, in Celsius?",
    "Email team@example.com that the release moves to Friday because two tests still fail.",
    "Save this as mean.py, with type hints added:\n\ndef mean(values):\n    if not values:\n"
    '        raise ValueError("values must not be empty")\n    return sum(values) / len(values)',
)


def tool(name: str, description: str, *parameters: str) -> dict[str, object]:
    schema = {"type": "object", "properties": {each: {"type": "string"} for each in parameters}}
    return {"name": name, "description": description, "parameters": schema}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="whose chat template takes tools")
    model = parser.parse_args().model
    target, tokenizer = models.from_pretrained(model), text.Tokenizer(model)
    tools = [{"type": "function", "function": tool(name, *rest)} for name, rest in TOOLS.items()]
    options = {"tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
    memory, total = None, np.zeros(2)
    for request in REQUESTS:
        prompt = tokenizer.encode_chat([{"role": "user", "content": request}], **options)
        seconds, result = race(
            target, drafters.Recycle(), [prompt], max_new_tokens=128, capacity=1024, memory=memory
        )
        memory, total, length = result.memory, total + seconds, int(result.lengths[0])
        print(repr(tokenizer.decode(result.tokens[0, :length].tolist())))
        rate = (length - 1) / int(result.rounds[0])
        print(f"  {length} tokens, {rate:.2f} a round: {seconds[0] / seconds[1]:.2f}x plain")
    print(f"Together: {total[0] / total[1]:.2f}x plain")


if __name__ == "__main__":
    main()
