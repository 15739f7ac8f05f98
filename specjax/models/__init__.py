"""Targets: built-in models from Hugging Face checkpoints, and adapters for your own."""

from specjax.models._adapters.attention_interceptor import with_cache
from specjax.models._adapters.entry_points import from_function, from_linen, from_nnx
from specjax.models._adapters.tunix import from_tunix
from specjax.models._load import from_pretrained, recommended_sampling
from specjax.models._model import Model
from specjax.models._rollout import tunix_rollout
from specjax.models._update import weights, with_weights

__all__ = [
    "Model",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_pretrained",
    "from_tunix",
    "recommended_sampling",
    "tunix_rollout",
    "weights",
    "with_cache",
    "with_weights",
]
