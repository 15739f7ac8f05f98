"""Draws the results of `llama_cpp_compare.py`: decoding speed by category, a panel for each file.

    python benchmarks/llama_cpp_plot.py PLOT.svg RESULTS.json...

Needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from specjax._cli._run import Run, speed

MODES = {
    "llama": ("llama.cpp, plain", "#cccccc"),
    "llama-simple": ("llama.cpp, lookup", "#999999"),
    "plain": ("specjax, plain", "#9ecae1"),
    "recycle": ("specjax, Recycle", "#08519c"),
}
# Spec-Bench's other categories are MT-Bench's, with one prompt or so each.
GROUPS = ["chat", "translation", "summarization", "qa", "math_reasoning", "rag"]


def main() -> None:
    plot, *files = sys.argv[1:]
    figure, axes = plt.subplots(1, len(files), figsize=(8, 3.6), sharey=True, layout="constrained")
    for file, panel in zip(files, np.atleast_1d(axes), strict=True):
        results = json.loads(Path(file).read_text())
        groups = [p["category"] if p["category"] in GROUPS else "chat" for p in results["prompts"]]
        for i, (mode, (label, colour)) in enumerate(MODES.items()):
            runs = list(zip(groups, results["runs"][mode], strict=True))
            rates = [
                speed([Run(**run) for own, run in runs if own == group]).decode_tokens_per_second
                for group in GROUPS
            ]
            print(file, mode, dict(zip(GROUPS, np.round(rates, 1).tolist(), strict=True)))
            panel.barh(
                np.arange(len(GROUPS)) + (i - 1.5) * 0.22, rates, 0.22, label=label, color=colour
            )
        panel.set(title=results["setup"]["model"].split("/")[-1], xlabel="tokens a second")
        panel.set_yticks(range(len(GROUPS)), GROUPS)
        panel.set_ylim(len(GROUPS) - 0.5, -0.5)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=len(MODES))
    figure.savefig(plot)


if __name__ == "__main__":
    main()
