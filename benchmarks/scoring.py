"""What scoring costs: beside prefill of the same text, and four choices beside one.

    python benchmarks/scoring.py [--context 480] [--repeats 5]

The cases take turns, so that a slow spell on the machine falls on them alike. Prefill computes the
logits of one position, and scoring those of all.
"""

import argparse
import functools
import time

import jax
import numpy as np

import specjax
from specjax import models, text
from specjax._cli._arguments import DEFAULT_MODEL

SENTENCE = "Explain how a hash table works, and then write one in Python. "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=480)
    parser.add_argument("--choice-lengths", type=int, nargs="+", default=[8, 160])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    target, rng = models.from_pretrained(arguments.model), np.random.default_rng(0)
    question = text.Tokenizer(arguments.model).encode(SENTENCE * arguments.context)
    question = question[: arguments.context]

    score = functools.partial(functools.partial, specjax.score, target)
    # Each case, and the one that it is compared with.
    cases = {
        "prefill": (lambda: specjax.init(target, None, [question], max_new_tokens=1), "prefill"),
        "score": (score([question]), "prefill"),
    }
    for length in arguments.choice_lengths:
        texts = [question + x for x in rng.integers(target.vocab_size, size=(4, length)).tolist()]
        one = f"1 choice of {length} tokens"
        cases[one] = score(texts[:1]), one
        cases[f"4 choices of {length} tokens"] = score(texts), one

    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(1 + arguments.repeats):  # the first turn compiles
        for name, (run, _) in cases.items():
            began = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - began)
    print(f"A question of {len(question)} tokens:")
    for name, (_, other) in cases.items():
        ratio = np.median(np.divide(seconds[name], seconds[other])[1:])
        beside = "" if other == name else f"  {ratio:.2f}x {other}"
        print(f"  {name:26}{np.median(seconds[name][1:]):7.2f} s{beside}")


if __name__ == "__main__":
    main()
