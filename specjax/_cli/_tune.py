"""`specjax tune`: measures what a pass costs, and keeps it."""

import argparse

import numpy as np

import specjax
from specjax._cli import _costs, _loading, _terminal
from specjax._state import cost_file


def run(arguments: argparse.Namespace) -> None:
    target = _loading.load_target(arguments)
    _terminal.progress("Timing passes...")
    cost = specjax.tune(target)
    nodes, seconds = np.asarray(cost.nodes), np.asarray(cost.seconds)
    _terminal.write("nodes  ms a pass  relative\n")
    for count, time in zip(nodes, seconds, strict=True):
        _terminal.write(f"{count:5.0f}  {time * 1e3:9.2f}  {time / seconds[0]:8.2f}\n")
    try:
        path = cost_file.save(_costs.setup(arguments.model, target), cost)
    except OSError as error:
        raise OSError(f"cannot save the costs ({error}); set XDG_CACHE_HOME") from error
    _terminal.note(f"Saved to {path}; the other commands will use it.")
