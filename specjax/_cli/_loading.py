"""Loads the target, the drafter and the sampling options that the flags name."""

import argparse
from typing import Any

import specjax
from specjax import drafters, models
from specjax._cli import _cache, _terminal
from specjax._cli._arguments import NEUTRAL_SAMPLING
from specjax.drafters._pretrained import is_head


def load_target(arguments: argparse.Namespace) -> Any:
    options = {name: getattr(arguments, name) for name in ("revision", "dtype", "quantize")}
    return load_model(arguments.model, **options)


def load_model(name: str, quantize: str | None = None, **options: Any) -> Any:
    _cache.keep_compiled_programs()
    _terminal.progress(f"Loading {name}...")
    return models.from_pretrained(name, quantize=quantize, **options)


def load_sampling(settings: dict[str, Any]) -> specjax.Sampling | None:
    """From those of `settings` that are about sampling; None if there are none."""
    options = {name: settings[name] for name in NEUTRAL_SAMPLING if name in settings}
    return specjax.Sampling(**options) if options else None


def load_drafter(
    name: str, target: Any, model: str, nodes: int | None = None, revision: str | None = None
) -> Any:
    """For `target`, which was loaded from `model` at `revision`."""
    size: dict[str, Any] = {} if nodes is None else {"nodes": nodes}
    match name:
        case "none":
            return None
        case "recycle":
            return drafters.Recycle(**size)
        case "lookup":
            return drafters.Lookup(**size)
        case "mtp":
            return drafters.from_pretrained(model, target, revision=revision, **size)
        case _ if is_head(name):
            return drafters.from_pretrained(name, target, **size)
        case _:
            return drafters.DraftModel(load_model(name), **size)
