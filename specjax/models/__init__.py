"""Flax NNX models that are targets, loaded from Hugging Face checkpoints."""

from specjax.models._load import from_pretrained

__all__ = ["from_pretrained"]
