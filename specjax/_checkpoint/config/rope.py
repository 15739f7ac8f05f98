"""The frequencies of rotary position embeddings."""

import math
from typing import Any

import numpy as np

from specjax._checkpoint.config.fields import number, refuse_options, size, unimplemented

_TYPES = ("default", "linear", "llama3")


def rope_frequencies(values: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    """Rounds to float32 where transformers does, since a position multiplies any difference."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise unimplemented("rope_parameters", given, "one set for all layers")
    rope = {
        "rope_theta": values.get("rope_theta", 10000.0),
        "original_max_position_embeddings": values["max_position_embeddings"],
    } | given
    if "original_max_position_embeddings" in values:
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    refuse_options(rope)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _TYPES:
        raise unimplemented("rope_type", rope_type, ", ".join(map(repr, _TYPES)))

    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    powers = float(np.float32(number(rope, "rope_theta"))) ** exponents.astype(np.float64)
    frequencies = 1 / powers.astype(np.float32)
    if rope_type == "linear":
        frequencies /= number(rope, "factor")
    elif rope_type == "llama3":
        frequencies = _scale_as_llama3(frequencies, rope)
    return tuple(frequencies.tolist())


def gemma_frequencies(values: dict[str, Any], head_dim: int, layer_type: str) -> tuple[float, ...]:
    """Gemma 3 has a set for each type of layer. In transformers 4 they have separate keys."""
    sets = values.get("rope_parameters") or {}
    if not isinstance(sets, dict) or not all(isinstance(one, dict | None) for one in sets.values()):
        raise unimplemented("rope_parameters", sets, "one set for each type of layer")
    full = layer_type == "full_attention"
    scaling = (values.get("rope_scaling") if full else None) or {}
    if not isinstance(scaling, dict):
        raise ValueError(f"rope_scaling must be an object, got {scaling!r}")
    own = {
        "rope_theta": values["rope_theta" if full else "rope_local_base_freq"],
        "rope_scaling": None,
        "rope_parameters": (sets.get(layer_type) or {}) | scaling,
    }
    return rope_frequencies(values | own, head_dim)


def _scale_as_llama3(frequencies: np.ndarray, rope: dict[str, Any]) -> np.ndarray:
    """Slows the waves longer than the original context, keeps the short ones, blends the rest."""
    factor = number(rope, "factor")
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if high <= low:
        raise ValueError(f"high_freq_factor={high} must exceed low_freq_factor={low}")
    # PyTorch divides a number by an array through the reciprocal, which rounds differently.
    wavelengths = (1 / frequencies) * (2 * math.pi)
    turns = (1 / wavelengths) * size(rope, "original_max_position_embeddings")
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies
