"""`specjax serve`: one client's speed beside the library's, and a crowd of clients on a toy.

    python benchmarks/server.py speed    # a stream over HTTP against text.stream, taking turns
    python benchmarks/server.py load     # 2,000 requests from 32 clients, a tenth of them bad

The second needs Linux. Both fail if a text differs from the one that it should equal.
"""

import argparse
import collections
import contextlib
import http.client
import json
import mmap
import random
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from server_process import Server, serve

from specjax._cli._arguments import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
CONTEXT, CLIENTS = 512, 32
MOST_GROWTH = 10  # MB
BAD = (
    {"prompt": [10**6]},
    {"prompt": [3] * CONTEXT},
    {"prompt": "a", "temperature": -1},
    {"prompt": "a", "best_of": 3},
    {
        "prompt": "a",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"if": 1}}},
    },
)


@contextlib.contextmanager
def post(server: Server, path: str, body: dict[str, Any]) -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        yield connection


def choices(response: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: {"):
            yield from json.loads(line.removeprefix(b"data: "))["choices"]


def timed(pieces: Iterable[str]) -> tuple[str, float]:
    """The text, and the seconds from its first piece to its end."""
    text, began = "", None
    for piece in pieces:
        text, began = text + piece, began or (time.perf_counter() if piece else None)
    return text, time.perf_counter() - began


def speed(arguments: argparse.Namespace) -> None:
    """Both sides keep what their drafter has learned from prompt to prompt."""
    from specjax import drafters, models, text

    name, budget = arguments.model, arguments.max_new_tokens
    target, tokenizer = models.from_pretrained(name), text.Tokenizer(name)
    drafter = drafters.Recycle() if arguments.drafter == "recycle" else None
    lines = (ROOT / "benchmarks/recycle_prompts.txt").read_text().splitlines()
    tokens, seconds, memory = 0, collections.Counter(), None

    def in_library(chat: Any) -> tuple[str, float]:
        nonlocal memory, tokens
        options = {"max_new_tokens": budget, "memory": memory, "capacity": 1024}
        outcome = timed(stream := text.stream(target, drafter, tokenizer, chat, **options))
        result = stream.result()
        memory, tokens = result.memory, tokens + int(result.lengths[0]) - 1
        return outcome

    def over_http(chat: Any) -> tuple[str, float]:
        body = {"messages": chat, "max_tokens": budget, "temperature": 0, "stream": True}
        with post(server, "/v1/chat/completions", body) as connection:
            return timed(c["delta"].get("content", "") for c in choices(connection.getresponse()))

    with serve("--model", name, "--drafter", arguments.drafter, *arguments.flags) as server:
        for i, line in enumerate(lines[:: len(lines) // arguments.prompts][: arguments.prompts]):
            texts = set()
            for side in (in_library, over_http)[:: -1 if i % 2 else 1]:
                answer, took = side([{"role": "user", "content": line}])
                texts.add(answer)
                seconds[side] += took
            assert len(texts) == 1, texts
    library, served = (tokens / seconds[side] for side in (in_library, over_http))
    print(f"{tokens} tokens: {library:.1f} tokens/s in the library, {served:.1f} served")
    print(f"The server has {served / library:.3f} of the library's speed.")


def load(arguments: argparse.Namespace) -> None:
    """The pool holds one whole context, so requests are preempted and prefixes evicted."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support import tiny_text

    bodies = [_body(random.Random(i)) for i in range(arguments.requests)]
    with tempfile.TemporaryDirectory() as folder:
        tiny_text.write_model(Path(folder), context=CONTEXT)
        tiny_text.write_byte_level_tokenizer(Path(folder))
        flags = "--model", folder, "--drafter", arguments.drafter, "--pages", CONTEXT // 16
        with serve(*flags, *arguments.flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
            began, outcomes, memory = time.perf_counter(), [], []
            for outcome in pool.map(lambda body: _ask(server, *body), bodies):
                outcomes.append(outcome)
                if len(outcomes) % (len(bodies) // 4) == 0:
                    memory.append(_resident_mb(server.pid))
            took = time.perf_counter() - began
            # Only if every page is free or evictable can one request have them all.
            whole = {"prompt": [2] * (CONTEXT - 8), "max_tokens": 8, "ignore_eos": True}
            with post(server, "/v1/completions", whole) as connection:
                held = json.load(connection.getresponse())["usage"]["total_tokens"]
        good = [
            (body, text) for (kind, body), text in zip(bodies, outcomes, strict=True) if not kind
        ]
        expected = _alone(folder, [body for body, _ in good])
    same = sum(text == alone for (_, text), alone in zip(good, expected, strict=True))
    kinds = collections.Counter(kind or "good" for kind, _ in bodies)
    print(f"{len(bodies)} requests from {CLIENTS} clients in {took:.0f} s: {dict(kinds)}")
    print(f"{same} of {len(good)} good ones got the text of plain decoding alone, with no server")
    print("Resident MB after each quarter:", ", ".join(f"{each:.1f}" for each in memory))
    print(f"A last request held {held} tokens of the pool's {CONTEXT}")
    assert same == len(good) and held == CONTEXT and memory[-1] - memory[0] < MOST_GROWTH


def _body(chance: random.Random) -> tuple[str | None, dict[str, Any]]:
    """What is wrong with it, if anything; and the body."""
    kind = chance.choices([None, "bad", "abandoned"], [90, 5, 5])[0]
    if kind == "bad":
        return kind, chance.choice(BAD)
    shared = [chance.randrange(2, 6)] * chance.choice([0, 20, 90])
    own = [chance.randrange(2, 258) for _ in range(chance.randint(0, 39))]
    body = {
        # It ends in ASCII: an answer's text omits bytes that finish the prompt's last character.
        "prompt": [*shared, *own, chance.randrange(2, 90)],
        "max_tokens": 300 if kind else chance.randint(1, 40),
        "temperature": chance.choice([0, 1.5]),
        "seed": chance.randrange(2**31),
        "stream": chance.random() < 0.5,
    }
    if chance.random() < 0.1:
        schema = {"schema": {"type": "string", "maxLength": chance.randint(1, 20)}}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return kind, body


def _ask(server: Server, kind: str | None, body: dict[str, Any]) -> str | None:
    with post(server, "/v1/completions", body) as connection:
        if kind == "abandoned":  # in mid-stream, or while it waits
            if body["stream"]:
                with connection.getresponse() as response:
                    next(choices(response))
            else:
                time.sleep(body["seed"] % 100 / 1000)
            return None
        response = connection.getresponse()
        assert response.status == (400 if kind else 200), response.read()
        if kind:
            return None
        parts = choices(response) if body["stream"] else json.load(response)["choices"]
        return "".join(part["text"] for part in parts)


def _alone(folder: str, bodies: list[dict[str, Any]]) -> list[str]:
    import jax

    import specjax
    from specjax import constraints, models, text

    target, tokenizer, texts = models.from_pretrained(folder), text.Tokenizer(folder), []
    for body in bodies:
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        result = specjax.generate(
            target,
            None,
            [body["prompt"]],
            max_new_tokens=body["max_tokens"],
            capacity=CONTEXT,
            sampling=specjax.Sampling(body["temperature"]),
            key=jax.random.key(body["seed"]),
            constraint=schema and constraints.json_schema(schema, folder, on_host=True),
        )
        texts.append(tokenizer.decode(jax.device_get(result.tokens)[0]))
    return texts


def _resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "load"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", choices=("recycle", "none"), default="recycle")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--requests", type=int, default=2000)
    arguments, flags = parser.parse_known_args()
    arguments.flags = flags  # for the server
    {"speed": speed, "load": load}[arguments.what](arguments)


if __name__ == "__main__":
    main()
