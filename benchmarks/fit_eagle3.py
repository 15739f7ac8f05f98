"""Fits an EAGLE-3 head within a time limit, and times it beside Recycle on unseen prompts.

    python benchmarks/fit_eagle3.py PROMPTS.jsonl --minutes 30 --out build/eagle3

The limit covers writing the training texts too. They start from `recycle_prompts.txt`, which a
language model wrote and which shares nothing with any benchmark. If `--out` holds a head already,
that one is timed. Every output is compared with plain decoding's.
"""

import argparse
import itertools
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import specjax
from specjax import drafters, fitting, models
from specjax._cli import _inputs, _prompts
from specjax._cli._decoder import Decoder
from specjax._cli._run import Run, ratio, speed
from specjax.text import Tokenizer

LENGTH = 192
SPARE_SECONDS = 5  # for saving the head and loading it again


def training_prompts(tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Endless. Three in four break off in the user's turn, so the model asks its own question."""
    lines = (Path(__file__).parent / "recycle_prompts.txt").read_text().splitlines()
    chats = [tokenizer.encode_chat([{"role": "user", "content": line}]) for line in lines]
    opening = sum(1 for _ in itertools.takewhile(lambda x: len(set(x)) == 1, zip(*chats)))  # noqa: B905
    rng = np.random.default_rng(0)
    while True:
        chat = chats[rng.integers(len(chats))]
        whole = rng.random() < 0.25 and len(chat) < LENGTH // 2
        yield chat if whole else chat[: opening + rng.integers(4)]


def fit(target: Any, arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    fitting.fit_head(
        drafters.Eagle3,
        target,
        training_prompts(Tokenizer(arguments.model)),
        arguments.out,
        seconds=60 * arguments.minutes - SPARE_SECONDS,
        length=LENGTH,
        depth=2,
        taps=arguments.taps,
        draft_vocab_size=arguments.draft_vocab_size,
        sampling=specjax.Sampling(0.8, top_k=50),
    )
    print(f"Fitted in {(time.monotonic() - began) / 60:.1f} minutes.")


def compare(target: Any, arguments: argparse.Namespace, prompts: list[list[int]]) -> bool:
    """Whether every output was plain decoding's. The decoders take turns, prompt by prompt."""
    head = drafters.from_pretrained(arguments.out, target, width=2, depth=3, nodes=6)
    budget, cost = arguments.max_new_tokens, specjax.tune(target)
    decoders = {
        "plain": Decoder(target, None, budget),
        "Recycle": Decoder(target, drafters.Recycle(), budget, cost),
        "Eagle3": Decoder(target, head, budget, cost),
    }
    if arguments.whole_trees:
        wide = head.with_tree(width=4, depth=4, nodes=16)
        decoders["Recycle, 16 nodes"] = Decoder(target, drafters.Recycle(16), budget, None, False)
        decoders["Eagle3, 16 nodes"] = Decoder(target, wide, budget, None, False)
    names, runs = list(decoders), dict[str, list[Run]]()
    for i, prompt in enumerate(prompts):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            runs.setdefault(name, []).append(decoders[name].measure(prompt))

    print("| Drafter | Tokens a round | Tokens/s | Speed-up | Same output |\n" + "|---" * 5 + "|")
    plain, all_same = speed(runs["plain"]).decode_tokens_per_second, True
    for name in names:
        own = speed(runs[name])
        same = sum(a.tokens == b.tokens for a, b in zip(runs["plain"], runs[name], strict=True))
        all_same &= same == len(prompts)
        print(
            f"| {name} | {own.tokens_per_round:.2f} | {own.decode_tokens_per_second:.1f} "
            f"| {ratio(own.decode_tokens_per_second, plain):.2f}x | {same} of {len(prompts)} |"
        )
    return all_same


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path, help="JSONL, as for `specjax bench`")
    parser.add_argument("--minutes", type=float, default=30, help="for fitting; at most 30")
    parser.add_argument("--out", type=Path, default=Path("build/eagle3"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--taps", type=int, nargs=3, help="by default the published ones")
    parser.add_argument("--draft-vocab-size", type=int, default=4096)
    parser.add_argument("--every", type=int, default=1, help="time only every n-th prompt")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--whole-trees", action="store_true", help="add runs at a fixed 16 nodes")
    arguments = parser.parse_args()
    if not 0.2 <= arguments.minutes <= 30:
        parser.error("--minutes must be from 0.2 to 30")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("specjax.fitting").setLevel(logging.INFO)

    encode = _inputs.PromptEncoder(arguments.model)
    unseen = _prompts.read_prompts(arguments.prompts)[:: arguments.every]
    prompts = [encode(prompt.text) for prompt in unseen]
    target = models.from_pretrained(arguments.model)
    if (arguments.out / "config.json").exists():
        print(f"Timing the head that is in {arguments.out}.")
    else:
        fit(target, arguments)
    if not compare(target, arguments, prompts):
        sys.exit("An output differs from plain decoding's.")


if __name__ == "__main__":
    main()
