"""`Recycle` over plain decoding after a long text to be summarized.

    python benchmarks/long_context.py PROMPTS.jsonl --contexts 400 4000

The text is the file's summarization prompts one after another, cut to length. Prefill is left out.
"""

import argparse
from pathlib import Path

import numpy as np
from batches import race

from specjax import drafters, text
from specjax._cli import _arguments, _loading, _prompts

REQUEST = "\n\nSummarize each of the texts above."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=_arguments.DEFAULT_MODEL)
    parser.add_argument("--contexts", type=int, nargs="+", default=[400, 4000])
    parser.add_argument("--texts", type=int, default=3, help="each begins with another prompt")
    parser.add_argument("--budget", type=int, default=128, help="new tokens for each text")
    arguments = parser.parse_args()
    target, tokenizer = _loading.load_model(arguments.model), text.Tokenizer(arguments.model)
    prompts = _prompts.read_prompts(arguments.prompts)
    articles = [prompt.text for prompt in prompts if prompt.category == "summarization"]
    for context in arguments.contexts:
        seconds, tokens, rounds, nodes = np.zeros(2), 0, 0, 0
        for first in range(arguments.texts):
            ids = tokenizer.encode("\n\n".join(articles[first:] + articles[:first]))
            if len(ids) < context:
                parser.error(f"the summarization prompts have only {len(ids)} tokens in all")
            message = {"role": "user", "content": tokenizer.decode(ids[:context]) + REQUEST}
            options = {
                "max_new_tokens": arguments.budget,
                "capacity": context + 2 * arguments.budget + 128,
            }
            took, result = race(
                target, drafters.Recycle(), [tokenizer.encode_chat([message])], **options
            )
            seconds += took
            tokens, rounds = tokens + int(result.lengths[0]) - 1, rounds + int(result.rounds[0])
            nodes += int(result.rounds[0] + result.proposed[0])
        print(
            f"{context:6} tokens: {seconds[0] / seconds[1]:.3f}x plain's {tokens / seconds[0]:.1f}"
            f" tokens/s, {tokens / rounds:.2f} a round from {nodes / rounds:.1f} nodes",
            flush=True,
        )


if __name__ == "__main__":
    main()
