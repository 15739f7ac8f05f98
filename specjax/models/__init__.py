"""Flax NNX models that are targets, loaded from Hugging Face checkpoints."""

from specjax.models._load import from_pretrained
from specjax.models._update import with_weights

__all__ = ["from_pretrained", "with_weights"]
