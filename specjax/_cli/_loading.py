"""Loads the target, the drafter and the sampling options that the flags name."""

import argparse
from typing import Any

import specjax
from specjax import drafters, models
from specjax._cli import _cache, _terminal
from specjax.drafters._pretrained import is_head


def load_model(name: str, quantize: str | None = None) -> Any:
    _cache.keep_compiled_programs()
    _terminal.progress(f"Loading {name}...")
    return models.from_pretrained(name, quantize=quantize)


def load_sampling(arguments: argparse.Namespace) -> specjax.Sampling | None:
    if not arguments.temperature:
        return None
    return specjax.Sampling(arguments.temperature, arguments.top_k or 0, arguments.top_p or 1.0)


def load_drafter(name: str, target: Any, model: str, nodes: int | None = None) -> Any:
    """For `target`, which was loaded from `model`."""
    size: dict[str, Any] = {} if nodes is None else {"nodes": nodes}
    match name:
        case "none":
            return None
        case "recycle":
            return drafters.Recycle(**size)
        case "lookup":
            return drafters.Lookup(**size)
        case "mtp":
            return drafters.from_pretrained(model, target, **size)
        case _ if is_head(name):
            return drafters.from_pretrained(name, target, **size)
        case _:
            return drafters.DraftModel(load_model(name), **size)
