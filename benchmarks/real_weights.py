"""Checks a model's real weights against transformers: token ids, logits and greedy text.

    python benchmarks/real_weights.py HuggingFaceTB/SmolLM3-3B --weights float32 bfloat16 gguf:bf16

The first of `--weights` writes the texts, plainly and with `Recycle`. Then each of them scores
those texts, as does transformers in float32. Each is a dtype, a value of `quantize=`, or "gguf:"
and a type that llama.cpp converts to. One model is in memory at a time, and nothing is timed.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import llama_cpp_setup
import numpy as np
from llama_cpp_accuracy import logits_of

import specjax
from specjax import drafters, models, text

CHAT = [
    {"role": "system", "content": "Be brief. /no_think"},
    {"role": "user", "content": "Why is the sky blue?"},
]
RAW = "# Größe: 1024×768 🙂\ndef fibonacci(n):\n"  # noqa: RUF001 (for the tokenizers)
WORKER = Path(__file__).with_name("real_weights_worker.py")


def load(model: str, weights: str, work: Path) -> tuple[Any, text.Tokenizer]:
    if weights.startswith("gguf:"):
        file = llama_cpp_setup.weights(work, model, weights.removeprefix("gguf:"))
        return models.from_pretrained(file), text.Tokenizer(file)
    option = "quantize" if weights.startswith("q") else "dtype"
    return models.from_pretrained(model, **{option: weights}), text.Tokenizer(model)


def write_texts(target: Any, prompts: list[list[int]], budget: int) -> list[list[int]]:
    plain, drafted = (
        specjax.generate(target, drafter, prompts, max_new_tokens=budget, eos_token_ids=())
        for drafter in (None, drafters.Recycle(4))
    )
    print("Recycle's tokens equal plain decoding's:", np.array_equal(plain.tokens, drafted.tokens))
    return [prompt + new for prompt, new in zip(prompts, plain.tokens.tolist(), strict=True)]


def run_transformers(model: str, texts: list[list[int]], work: Path) -> tuple[Any, np.ndarray]:
    """Its ids for the prompts, and its logits for the texts."""
    with tempfile.TemporaryDirectory() as folder:
        job = {"model": model, "chat": CHAT, "raw": RAW, "texts": texts}
        python, file = llama_cpp_setup.converter_python(work), Path(folder, "logits.npy")
        answer = subprocess.check_output([python, WORKER, file], input=json.dumps(job), text=True)
        return json.loads(answer), np.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--weights", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--budget", type=int, default=24, help="new tokens for each prompt")
    parser.add_argument("--work", type=Path, default=Path("build/llama.cpp"))
    arguments = parser.parse_args()
    model, work, texts, found = arguments.model, arguments.work.resolve(), [], {}
    for weights in arguments.weights:
        target, tokenizer = load(model, weights, work)
        prompts = [tokenizer.encode_chat(CHAT), tokenizer.encode(RAW)]
        if not texts:
            texts = write_texts(target, prompts, arguments.budget)
            print(*(repr(tokenizer.decode(each[-arguments.budget :])) for each in texts), sep="\n")
        found[weights] = prompts, np.concatenate([logits_of(target, each) for each in texts])
        del target

    prompts, exact = run_transformers(model, texts, work)
    ends = np.cumsum([len(each) for each in texts])
    choices = np.concatenate([exact[end - arguments.budget - 1 : end - 1] for end in ends]).argmax(
        1
    )
    written = np.concatenate([each[-arguments.budget :] for each in texts])
    print(f"transformers chooses {(choices == written).sum()} of the {len(written)} new tokens too")
    print(f"{len(exact)} positions  same ids  largest error   mean KL  same argmax")
    for weights, (ids, logits) in found.items():
        p, q = (np.asarray(jax.nn.log_softmax(each), float) for each in (exact, logits))
        kl, same = (np.exp(p) * (p - q)).sum(1).mean(), (p.argmax(1) == q.argmax(1)).sum()
        error = abs(logits - exact).max()
        print(f"{weights:13} {ids == prompts!s:>9} {error:14.2g} {kl:9.2g} {same:12}")


if __name__ == "__main__":
    main()
