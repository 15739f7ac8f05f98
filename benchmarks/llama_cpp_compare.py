"""Runs specjax beside llama.cpp, prompt by prompt, on the same GGUF file, token ids and cores.

    python benchmarks/llama_cpp_compare.py PROMPTS.jsonl --type q4_0 --sweep  # llama.cpp's settings
    python benchmarks/llama_cpp_compare.py PROMPTS.jsonl --type q4_0          # compares, using them
    python benchmarks/llama_cpp_compare.py PROMPTS.jsonl --type q4_0 --quick  # for tuning

The first use builds llama.cpp and converts the model, which needs CMake, a C++20 compiler and room
for PyTorch. Both sides use every core that the process may run on; restrict them with `taskset`.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import llama_cpp_accuracy as accuracy
import llama_cpp_setup
import openvino_peer
import startup
from llama_cpp_peer import Peer, Setting
from llama_cpp_sweep import sweep

from specjax import drafters
from specjax._cli import _arguments, _costs, _inputs, _loading, _prompts
from specjax._cli._decoder import Decoder
from specjax._cli._run import Run, ratio, speed

# Used until a sweep has chosen better ones.
LLAMA_MODES = {
    "llama": Setting(),
    "llama-cache": Setting(lookup="cache", drafts=2),
    "llama-simple": Setting(lookup="simple", ngram=3, drafts=3),
}
# The drafter, and whether it keeps its tables from prompt to prompt.
SPECJAX_MODES = {
    "plain": (None, False),
    "recycle": (drafters.Recycle(), True),
    "recycle-fresh": (drafters.Recycle(), False),
    "lookup": (drafters.Lookup(), False),
}
PARTS = "speed", "accuracy", "startup"
BUDGET = 128
SWEEP_PROMPTS = 6
QUICK = {"limit": 2, "budget": 48, "parts": ["speed"], "modes": ["llama", "plain", "recycle"]}
# Threads spin for a moment after their last job before they sleep.
SETTLE_SECONDS = 0.1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = [*LLAMA_MODES, *SPECJAX_MODES]
    parser.add_argument("prompts", type=Path, help="a file that `specjax bench` reads")
    parser.add_argument("--model", default=_arguments.DEFAULT_MODEL)
    parser.add_argument("--type", choices=llama_cpp_setup.TYPES, default="q4_0")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes[:-1])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--limit", type=int, help="use this many prompts, evenly spaced")
    parser.add_argument("--budget", type=int, default=BUDGET, help="new tokens for each prompt")
    parser.add_argument("--quick", action="store_true", help=f"changes the defaults to {QUICK}")
    parser.add_argument("--sweep", action="store_true", help="choose llama.cpp's settings and stop")
    parser.add_argument("--avx2", action="store_true", help="both sides use only AVX2 kernels")
    parser.add_argument("--openvino", choices=["int4", "int8"], help="run OpenVINO GenAI too")
    parser.add_argument("--work", type=Path, default=Path("build/llama.cpp"))
    parser.add_argument("--output", type=Path, help="default: MODEL.TYPE.results.json in --work")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model, work, budget = arguments.model, arguments.work.resolve(), arguments.budget
    prompts, encode = _prompts.read_prompts(arguments.prompts), _inputs.PromptEncoder(model)
    texts = accuracy.choose_texts([encode(prompt.text) for prompt in prompts])
    limit = arguments.limit or (SWEEP_PROMPTS if arguments.sweep else len(prompts))
    count = min(len(prompts), limit)
    prompts = [prompts[(2 * i + 1) * len(prompts) // (2 * count)] for i in range(count)]
    encoded = [encode(prompt.text) for prompt in prompts]

    jax.config.update("jax_platforms", "cpu")
    work.mkdir(parents=True, exist_ok=True)
    if arguments.avx2:
        os.environ["SPECJAX_CPU"] = "avx2"
    driver = llama_cpp_setup.driver(work, arguments.avx2)
    file = llama_cpp_setup.weights(work, model, arguments.type)
    stem = work / (file.stem + ".avx2" * arguments.avx2)
    target = _loading.load_model(str(file))
    setup = _costs.setup(str(file), target)
    sizes = setup["cores"], max(map(len, encoded + texts)), budget
    start_peer = functools.partial(Peer, driver, file, *sizes, target.eos_token_ids)
    sweep_file = Path(f"{stem}.sweep.json")
    if arguments.sweep:
        write_json(sweep_file, swept := {"setup": setup} | sweep(start_peer, encoded))
        print(json.dumps(swept["chosen"], indent=2))
        return

    settings = LLAMA_MODES | {"prefill": Setting()}
    swept = json.loads(sweep_file.read_text()) if sweep_file.exists() else {}
    settings |= {mode: Setting(**fields) for mode, fields in swept.get("chosen", {}).items()}
    if not swept:
        print("No --sweep has been run for this file: llama.cpp may be slow.", file=sys.stderr)
    cost = _costs.load(setup)
    record: dict[str, Any] = {
        "setup": setup | {"jax": jax.__version__, "tuned": cost is not None, "budget": budget},
        "llama_cpp": {
            "vendored_by": f"llama-cpp-python {llama_cpp_setup.VERSION}",
            "settings": {mode: setting._asdict() for mode, setting in settings.items()},
            "sweep": swept,
        },
    }

    def save(**fields: Any) -> None:
        record.update(fields)
        write_json(arguments.output or Path(f"{stem}.results.json"), record)

    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(contextlib.closing(start_peer()))
        measures: dict[str, Callable[[list[int]], Run]] = {}
        sides = {
            "llama.cpp": functools.partial(peer.logits, settings["llama"]),
            "specjax": functools.partial(accuracy.logits_of, target),
        }
        if arguments.openvino:
            other = openvino_peer.OpenVino(work, model, arguments.openvino, setup["cores"], budget)
            stack.callback(other.close)
            sides["OpenVINO"] = other.logits
            for mode, drafts in openvino_peer.MODES.items():
                measures[mode] = functools.partial(other.measure, drafts)
        if "speed" in arguments.parts:
            for mode in arguments.modes:
                if mode in LLAMA_MODES:
                    measures[mode] = functools.partial(measure_llama, peer, settings, mode)
                else:
                    drafter, carry = SPECJAX_MODES[mode]
                    measures[mode] = Decoder(target, drafter, budget, cost, carry=carry).measure
            for done, (runs, idle) in enumerate(interleave(measures, encoded, peer), start=1):
                save(
                    prompts=[{"line": p.line, "category": p.category} for p in prompts[:done]],
                    summary=summarise(runs),
                    idle_side_cpu_seconds=idle,
                    runs={mode: [run._asdict() for run in runs[mode]] for mode in runs},
                )
                print(f"{done} of {len(prompts)} prompts", file=sys.stderr)
            print_summary(summarise(runs), len(prompts))
            print_categories(runs, [prompt.category for prompt in prompts])
            print("CPU seconds used while the other side was timed:", idle)
        if "accuracy" in arguments.parts:
            kept = work / f"{llama_cpp_setup.file_stem(model)}.npz"
            exact = accuracy.reference(model, texts, kept)
            save(kl={side: accuracy.mean_kl(exact, run, texts) for side, run in sides.items()})
            print("KL divergence from float32:", record["kl"])
    if "startup" in arguments.parts:
        save(startup=measure_startup(start_peer(), file, encode(startup.PROMPT)))
        print(f"The file has {file.stat().st_size / 1e9:.2f} GB.", *record["startup"], sep="\n")


def measure_startup(peer: Peer, file: Path, prompt: list[int]) -> list[str]:
    """Of a new process on each side. llama.cpp maps the file, which is its quickest start."""
    with contextlib.closing(peer):
        began = time.perf_counter()
        peer.prefill(Setting(huge_pages=False), prompt)
        llama = startup.describe("llama.cpp", time.perf_counter() - began, peer.peak_bytes())
    # Linux counts a parent's memory in its child's peak, so a small process starts the command.
    own = subprocess.check_output([sys.executable, startup.__file__, file], text=True)
    return [llama, *own.splitlines()]


def measure_llama(peer: Peer, settings: dict[str, Setting], mode: str, prompt: list[int]) -> Run:
    """Each mode is credited with llama.cpp's fastest prefill."""
    prefill_seconds, _ = peer.prefill(settings["prefill"], prompt)
    return peer.measure(settings[mode], prompt)._replace(prefill_seconds=prefill_seconds)


def interleave(
    measures: dict[str, Callable[[list[int]], Run]], prompts: list[list[int]], peer: Peer
) -> Iterator[tuple[dict[str, list[Run]], dict[str, float]]]:
    """After each prompt: the runs so far, and the CPU time that each side used while idle."""
    runs: dict[str, list[Run]] = {mode: [] for mode in measures}
    idle = {"specjax": 0.0, "llama.cpp": 0.0}
    for index, prompt in enumerate(prompts):
        # A machine's speed drifts, so the order is reversed for every other prompt.
        for mode in reversed(measures) if index % 2 else measures:
            side, clock = (
                ("llama.cpp", peer.cpu_seconds)
                if mode in SPECJAX_MODES
                else ("specjax", time.process_time)
            )
            time.sleep(SETTLE_SECONDS)
            before = clock()
            runs[mode].append(measures[mode](prompt))
            idle[side] += clock() - before
        yield runs, {side: round(seconds, 3) for side, seconds in idle.items()}


def summarise(runs: dict[str, list[Run]]) -> dict[str, dict[str, Any]]:
    rates = {mode: speed(runs[mode]).decode_tokens_per_second or 0.0 for mode in runs}
    baselines = {
        "llama": rates.get("llama"),
        "llama-best": max(rates.get(mode, 0.0) for mode in LLAMA_MODES),
        "plain": rates.get("plain"),
    }
    peer_prefill = next(
        (speed(runs[mode]).prefill_tokens_per_second for mode in runs if mode in LLAMA_MODES), None
    )
    summary = {}
    for mode in runs:
        own = speed(runs[mode])
        summary[mode] = own._asdict() | {
            "decode_ratio": {name: ratio(rates[mode], rate) for name, rate in baselines.items()},
            "prefill_ratio": ratio(own.prefill_tokens_per_second, peer_prefill),
        }
        if "plain" in runs:
            pairs = [(a.tokens, b.tokens) for a, b in zip(runs["plain"], runs[mode], strict=True)]
            shared = sum(shared_length(*pair) for pair in pairs)
            summary[mode]["identical_to_plain"] = sum(a == b for a, b in pairs)
            # Two texts are unrelated once they diverge, so later tokens say nothing.
            parted = sum(a != b for a, b in pairs)
            summary[mode]["agreement_with_plain"] = shared / (shared + parted)
    return summary


def shared_length(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    return next((i for i in range(shorter) if a[i] != b[i]), shorter)


def print_summary(summary: dict[str, dict[str, Any]], prompts: int) -> None:
    header = ("decode/s", "a round", "x llama", "x best", "x plain", "prefill/s", "x llama")
    print(f"{'':18}", *(f"{title:>9}" for title in header), " against specjax's plain decoding")
    for mode, row in summary.items():
        figures = (
            *(row["decode_tokens_per_second"], row["tokens_per_round"]),
            *row["decode_ratio"].values(),
            *(row["prefill_tokens_per_second"], row["prefill_ratio"]),
        )
        cells = [f"{figure:9.2f}" if figure else f"{'-':>9}" for figure in figures]
        if "identical_to_plain" in row:
            cells.append(f" {row['identical_to_plain']}/{prompts} identical,")
            cells.append(f"{row['agreement_with_plain']:.1%} of tokens agree")
        print(f"{mode:18}", *cells)


def print_categories(runs: dict[str, list[Run]], categories: list[str]) -> None:
    """Each category is compared with the mode of llama.cpp that is fastest on it."""
    for category in dict.fromkeys(categories):
        rows = [i for i, name in enumerate(categories) if name == category]
        summary = summarise({mode: [runs[mode][i] for i in rows] for mode in runs})
        ratios = {mode: row["decode_ratio"]["llama-best"] for mode, row in summary.items()}
        cells = (f"{mode} {x:.2f}" for mode, x in ratios.items() if x and mode in SPECJAX_MODES)
        print(f"{category:18}", *cells, sep="  ")


def write_json(path: Path, record: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record) + "\n")
    partial.replace(path)


if __name__ == "__main__":
    main()
