"""What jump-forward decoding (`graft=`) saves on JSON, over 20 schemas.

    python benchmarks/json_grafting.py HuggingFaceTB/SmolLM2-360M-Instruct

Every finished output must parse and validate, and every way of decoding must give the tokens that
plain masked decoding gives. Needs the `constraints` extra.
"""

import argparse
import json
import sys
import time
from typing import Any, NamedTuple

import jax
import jsonschema
import numpy as np

import specjax
from specjax import constraints, drafters, models
from specjax._checkpoint.files import Checkpoint
from specjax.text._tokenizer import Tokenizer

Schema = dict[str, Any]

_LONGEST_PROMPT = 128  # One capacity serves every task, so they share their programs.


def fields(optional: tuple[str, ...] = (), **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def array(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def string(**rules: Any) -> Schema:
    return {"type": "string", **rules}


def between(low: int, high: int) -> Schema:
    return {"type": "integer", "minimum": low, "maximum": high}


def enum(*values: Any) -> Schema:
    return {"enum": list(values)}


TEXT, NAME = string(), string(maxLength=30)
INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("integer", "number", "boolean"))
POINT = {"$ref": "#/$defs/point"}

TASKS: dict[str, Schema] = {
    "Invent a person.": fields(first_name=TEXT, last_name=TEXT, age=between(0, 120)),
    "Give a postal address in Ohio.": fields(
        street=TEXT, city=TEXT, state=string(pattern="^[A-Z]{2}$"), zip=string(pattern=r"^\d{5}$")
    ),
    "Classify this review: 'The battery died in a day.'": fields(
        sentiment=enum("positive", "neutral", "negative"), confidence=NUMBER
    ),
    "Call the weather tool for Paris.": fields(
        name={"const": "get_current_weather"},
        arguments=fields(location=TEXT, unit=enum("celsius", "fahrenheit")),
    ),
    "List three fruits.": array(NAME, 3, 3),
    "List some prime numbers.": array(INTEGER, 4, 8),
    "Describe the novel Moby-Dick.": fields(
        title=TEXT, author=TEXT, publication_year=INTEGER, genres=array(NAME, 1, 3)
    ),
    "Schedule a team meeting.": fields(
        title=NAME, starts_at=string(format="date-time"), duration_minutes=between(5, 240)
    ),
    "Make up a user account.": fields(
        id=string(format="uuid"), email=string(format="email"), is_active=BOOLEAN
    ),
    "Make up an order of two items.": fields(
        order_id=INTEGER, items=array(fields(product=NAME, quantity=INTEGER, price=NUMBER), 2, 2)
    ),
    "Give the coordinates of Tokyo.": fields(
        type={"const": "Point"},
        coordinates={"type": "array", "prefixItems": [NUMBER, NUMBER], "items": False},
    ),
    "Give a line segment.": fields(start=POINT, end=POINT)
    | {"$defs": {"point": fields(x=INTEGER, y=INTEGER)}},
    "Configure a web server.": fields(
        ("debug", "log_level"),
        host=string(format="ipv4"),
        port=INTEGER,
        debug=BOOLEAN,
        log_level=enum("debug", "info", "error"),
    ),
    "Report a failed request.": {
        "anyOf": [fields(result=TEXT), fields(error=fields(code=between(400, 599), message=TEXT))]
    },
    "Give the ages of Ann and Bob, by name.": {"type": "object", "additionalProperties": INTEGER},
    "Name the capital of France and its river, if any.": fields(
        capital=TEXT, river={"type": ["string", "null"]}
    ),
    "Translate 'coffee with milk' into French.": fields(
        langue={"const": "français"}, traduction=string(minLength=1, maxLength=60)
    ),
    "Describe the colour orange.": fields(
        hex=string(pattern="^#[0-9a-f]{6}$"), rgb=array(between(0, 255), 3, 3)
    ),
    "Describe a release of a Python package.": fields(
        name=NAME,
        version=string(pattern=r"^\d{1,2}\.\d{1,2}\.\d{1,2}$"),
        released=string(format="date"),
        homepage=string(format="uri"),
    ),
    "Write a quiz question about planets.": fields(
        question=TEXT, choices=array(NAME, 4, 4), correct_choice=enum("A", "B", "C", "D")
    ),
}


class Run(NamedTuple):
    tokens: list[int]
    finished: bool
    rounds: int
    seconds: float


def decode(target: Any, drafter: Any, prompt: list[int], repeats: int, **options: Any) -> Run:
    """The least time of `repeats` calls, prompt included, after one that compiles."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(specjax.generate(target, drafter, [prompt], **options))
        times.append(time.perf_counter() - start)
    result.raise_for_status()
    tokens = np.asarray(result.tokens)[0, : int(result.lengths[0])].tolist()
    finished = int(result.status[0]) == specjax.Status.EOS
    return Run(tokens, finished, int(result.rounds[0]), min(times[1:] or times))


def fault(text: str, schema: Schema) -> str | None:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).splitlines()[0]
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="0 times the call that compiles")
    arguments = parser.parse_args()
    target = models.from_pretrained(arguments.model)
    tokenizer = Tokenizer(Checkpoint(arguments.model))
    ways = {
        "plain": (None, False),
        "jump-forward": (None, True),
        "Recycle": (drafters.Recycle(), False),
        "both": (drafters.Recycle(), True),
    }

    runs: dict[str, list[Run]] = {name: [] for name in ways}
    invalid = 0
    for task, schema in TASKS.items():
        # The prompt leaves the schema out, or the drafter would copy its names from there.
        prompt = tokenizer.encode_chat([{"role": "user", "content": f"{task} Answer in JSON."}])
        options = {
            "constraint": constraints.json_schema(schema, arguments.model),
            "max_new_tokens": arguments.max_new_tokens,
            "capacity": _LONGEST_PROMPT + arguments.max_new_tokens,
        }
        for name, (drafter, graft) in ways.items():
            run = decode(target, drafter, prompt, arguments.repeats, graft=graft, **options)
            runs[name].append(run)
            if run.finished and (why := fault(tokenizer.decode(run.tokens), schema)):
                invalid += 1
                print(f"INVALID ({name}): {why}")
        plain = runs["plain"][-1]
        print(tokenizer.decode(plain.tokens) + ("" if plain.finished else " ..."), flush=True)

    print(f"\n{'':18} finished  identical  tokens  rounds  seconds  speed-up")
    plain_speed = _speed(runs["plain"])
    different = 0
    for name, own in runs.items():
        identical = sum(a.tokens == b.tokens for a, b in zip(own, runs["plain"], strict=True))
        different += len(own) - identical
        print(
            f"{name:18} {sum(run.finished for run in own):8} {identical:10} "
            f"{sum(len(run.tokens) for run in own):7} {sum(run.rounds for run in own):7} "
            f"{sum(run.seconds for run in own):8.2f} {_speed(own) / plain_speed:9.2f}"
        )
    print(f"\n{invalid} finished outputs are invalid, and {different} differ from plain decoding.")
    return 1 if invalid or different else 0


def _speed(runs: list[Run]) -> float:
    return sum(len(run.tokens) for run in runs) / sum(run.seconds for run in runs)


if __name__ == "__main__":
    sys.exit(main())
