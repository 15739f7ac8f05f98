"""Speculative decoding for JAX: several tokens a pass, and the same output."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "Block",
    "Completion",
    "Completions",
    "Context",
    "Cost",
    "Drafter",
    "History",
    "Info",
    "Noise",
    "Output",
    "Pass",
    "PrefixCache",
    "Proposal",
    "Request",
    "Result",
    "RowPool",
    "Sampling",
    "Scores",
    "Setup",
    "State",
    "Status",
    "Target",
    "admit",
    "constraints",
    "debug",
    "drafters",
    "finish",
    "generate",
    "generate_many",
    "init",
    "init_rows",
    "ops",
    "pictures",
    "propose",
    "release",
    "rules",
    "scan_path",
    "scan_tree",
    "score",
    "step",
    "testing",
    "tune",
    "verify",
]

_SUBMODULES = (
    "constraints",
    "debug",
    "drafters",
    "fitting",
    "models",
    "ops",
    "pictures",
    "rules",
    "sglang",
    "testing",
    "text",
)

if TYPE_CHECKING:
    from specjax import constraints, debug, drafters, ops, pictures, rules, testing
    from specjax._api import *
else:
    # JAX takes a second to import, which the command's help and its errors should not wait for.
    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"specjax.{name}")
        if name in __all__:
            return getattr(importlib.import_module("specjax._api"), name)
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *_SUBMODULES, "__version__"})
