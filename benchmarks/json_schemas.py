"""How many real schemas compile, where they run, how long that takes, and whether outputs validate.

    python benchmarks/json_schemas.py SCHEMAS.jsonl HuggingFaceTB/SmolLM2-135M-Instruct

Each line of the file has a `schema` and a `name`, as in JSONSchemaBench. Only the model's tokenizer
is read: the samples come from a target with random logits, and jsonschema checks them. It exits
with 1 if one is invalid. Needs the `constraints` extra and `jsonschema[format-nongpl]`.
"""

import argparse
import collections
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import jsonschema
import numpy as np

import specjax
from specjax import Status, constraints, testing, text

_CLOSING_BIAS = 4.0  # Without it a string would run for hundreds of tokens.
_HASHES = 251
_FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER


def random_target(tokenizer: text.Tokenizer, vocab_size: int) -> testing.ToyTarget:
    """Its logits are Gumbel noise, so that greedy decoding samples."""
    pieces = (tokenizer.decode([token]) for token in range(vocab_size))
    closes = np.array([not piece or bool({*piece} & {*'"]}'}) for piece in pieces])
    noise = np.random.default_rng(0).gumbel(size=(_HASHES, vocab_size))
    return testing.ToyTarget(jnp.asarray(noise + _CLOSING_BIAS * closes, jnp.float32))


def find_fault(schema: Any, output: str) -> str | None:
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind(schema, format_checker=_FORMATS).validate(json.loads(output))
    except (json.JSONDecodeError, jsonschema.ValidationError) as error:
        return str(error).partition("\n")[0]
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("schemas", type=Path)
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=2, help="for each schema")
    parser.add_argument("--max-new-tokens", type=int, default=1000)
    arguments = parser.parse_args()
    lines = arguments.schemas.read_text("utf-8-sig").split("\n")
    records = [json.loads(line) for line in lines if line.strip()]

    tokenizer = text.Tokenizer(arguments.model)
    # This also reads the vocabulary, which happens once in a process and is not timed.
    target = random_target(tokenizer, len(constraints.regex("a", arguments.model).classes))
    places: collections.Counter[str] = collections.Counter()
    endings: collections.Counter[str] = collections.Counter()
    seconds, invalid = [], 0
    for number, record in enumerate(records):
        start = time.process_time()
        try:
            constraint = constraints.json_schema(record["schema"], arguments.model)
        except ValueError as error:
            print(f"{record['name']} is refused: {error}")
            continue
        finally:
            seconds.append(time.process_time() - start)
        on_host = isinstance(constraint, constraints.Grammar) or constraint.unbounded is not None
        places["on the host" if on_host else "on the device"] += 1
        result = specjax.generate(
            target,
            None,
            [[number % _HASHES, sample] for sample in range(arguments.samples)],
            max_new_tokens=arguments.max_new_tokens,
            eos_token_ids=tokenizer.eos_token_ids,
            constraint=constraint,
        )
        for tokens, status in zip(np.asarray(result.tokens), result.status.tolist(), strict=True):
            endings[Status(status).name] += 1
            output = tokenizer.decode(tokens)
            if status == Status.EOS and (fault := find_fault(record["schema"], output)):
                print(f"{record['name']} gave an invalid output: {fault}")
                invalid += 1

    for label, count in {"accepted": places.total(), **places}.items():
        print(f"{label}: {count} of {len(records)} ({count / len(records):.1%})")
    median, worst = statistics.median(seconds), max(seconds)
    print(f"CPU time to compile: median {median:.3f} s, worst {worst:.3f} s")
    print(f"samples by status: {dict(endings)}; invalid among the finished: {invalid}")
    return int(invalid > 0)


if __name__ == "__main__":
    sys.exit(main())
