"""Runs lm-evaluation-harness against `specjax serve` and against transformers, and compares.

Run it in an environment with PyTorch and `lm_eval[api,hf]`, and name the one that has specjax:

    python benchmarks/lm_eval_compare.py --python .venv/bin/python

There is one small task of each kind, whose text and labels a model wrote. Both sides use float32.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from server_process import serve

CONTEXT = 128  # The last passage is longer, so it is scored in windows.
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "Madrid"]),
    ("Which animal barks?", ["A dog", "A cat", "A goldfish"]),
    ("What is 7 times 8?", ["56", "54", "63"]),
    ("Which planet is the largest?", ["Jupiter", "Mars", "The Earth"]),
    ("What do bees make?", ["Honey", "Milk", "Café crème"]),
    ("Which gas do plants take in?", ["Carbon dioxide", "Helium", "Oxygen"]),
    ("How many legs has a spider?", ["Eight", "Six", "Four"]),
    ("Which is the smallest prime?", ["2", "1", "3"]),
]
PASSAGES = [
    "The ferry left at dawn, and by noon the coast was a grey line behind it.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    " ".join(f"On day {day} it rained for {day * 7 % 11} hours." for day in range(1, 15)),
]
ASK = "Question: {{question}}\nAnswer:"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": ASK,
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": ASK,
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder: Path) -> list[dict[str, Any]]:
    questions = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    tasks = []
    for name, task in TASKS.items():
        rows = [{"passage": text} for text in PASSAGES] if name == "perplexity" else questions
        (file := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        source = {"data_files": {"test": str(file)}, "cache_dir": str(folder)}
        data = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        tasks.append({"task": name, **data, **task})
    return tasks


def evaluate(kind: str, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        tasks = write_tasks(Path(folder))
        return lm_eval.simple_evaluate(kind, options, tasks, device="cpu", bootstrap_iters=0)


def responses(results: dict[str, Any], task: str) -> list[Any]:
    return [each for sample in results["samples"][task] for each in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="an interpreter that has specjax[serve]")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    flags = "--model", arguments.model, "--dtype", "float32", "--max-context", 2 * CONTEXT
    with serve(*flags, python=arguments.python) as server:
        # Its windows are two tokens shorter than `max_length`, and those of "hf" are not.
        options = {"base_url": f"{server.url}/completions", "max_length": CONTEXT + 2}
        ours = evaluate("local-completions", model=arguments.model, **options)
    theirs = evaluate("hf", pretrained=arguments.model, dtype="float32", max_length=CONTEXT)

    agree = responses(ours, "generation") == responses(theirs, "generation")
    print(f"The generated texts are {'the same' if agree else 'NOT the same'}.")
    pairs = list(zip(responses(ours, "choice"), responses(theirs, "choice"), strict=True))
    gap = max(abs(a[0] - b[0]) for a, b in pairs)
    agree &= gap < 1e-3 and all(a[1] == b[1] for a, b in pairs)
    print(f"The {len(pairs)} choices' log-likelihoods differ by at most {gap:.1e}.")
    for task, config in TASKS.items():
        for metric in (entry["metric"] for entry in config["metric_list"]):
            a, b = (results["results"][task][f"{metric},none"] for results in (ours, theirs))
            print(f"{task:12}{metric:18}specjax {a:<12.6f}transformers {b:.6f}")
            agree &= math.isclose(a, b, rel_tol=1e-4)
    if not agree:
        raise SystemExit("They differ.")


if __name__ == "__main__":
    main()
