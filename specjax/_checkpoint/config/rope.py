"""RoPE's inverse frequencies, with each kind of scaling."""

import math
from typing import Any

import numpy as np

from specjax._checkpoint.config.fields import number, refuse_options, size, unimplemented

_TYPES = ("default", "linear", "llama3")


def parse_inv_freq(values: dict[str, Any], head_dim: int) -> tuple[float, ...]:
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
    inv_freq = 1 / powers.astype(np.float32)
    if rope_type == "linear":
        inv_freq /= number(rope, "factor")
    elif rope_type == "llama3":
        inv_freq = _scale_as_llama3(inv_freq, rope)
    return tuple(inv_freq.tolist())


def _scale_as_llama3(inv_freq: np.ndarray, rope: dict[str, Any]) -> np.ndarray:
    """Slows the waves longer than the original context, keeps the short ones, blends the rest."""
    factor = number(rope, "factor")
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if high <= low:
        raise ValueError(f"high_freq_factor={high} must exceed low_freq_factor={low}")
    # PyTorch divides a number by an array through the reciprocal, which rounds differently.
    wavelengths = (1 / inv_freq) * (2 * math.pi)
    rotations = (1 / wavelengths) * size(rope, "original_max_position_embeddings")
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return (1 - kept) * inv_freq / factor + kept * inv_freq
