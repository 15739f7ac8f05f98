"""Finds what `specjax tune` measured for a model on this kind of machine."""

from typing import Any

import jax

import specjax
from specjax._backends import cpu, native
from specjax._cli import _inputs, _terminal
from specjax._state import cost_file


def setup(model: str, target: Any) -> dict[str, Any]:
    """What the time of a pass depends on."""
    # A model that is not quantized has no such key, as in the files of earlier releases.
    types = target.sources.block_types
    return ({"quantized": "+".join(types)} if types else {}) | {
        "model": _inputs.model_name(model),
        "dtype": str(target.dtype),
        "device": jax.devices()[0].device_kind,
        "instruction_set": None if native.why_missing() else cpu.instruction_set(),
        "cores": cost_file.usable_cores(),
    }


def load(key: dict[str, Any]) -> specjax.Cost | None:
    """The stored cost, or None for the default. A bad file is reported and skipped."""
    try:
        return cost_file.load(key)
    except ValueError as error:
        _terminal.note(f"specjax: warning: not using {error}. Run specjax tune again.")
        return None
