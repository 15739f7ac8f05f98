"""Parses RoPE's parameters, with each kind of scaling."""

import math
from typing import Any

import numpy as np

from specjax._checkpoint.config.fields import flag, number, refuse_options, size, unimplemented
from specjax._nn.rope import Rope

_TYPES = ("default", "linear", "llama3", "yarn")
# Keys of YaRN that vLLM reads and transformers does not. They agree only where these are 1.
_NOT_IN_TRANSFORMERS = "extrapolation_factor", "attn_factor"


def rope_parameters(values: dict[str, Any]) -> dict[str, Any]:
    """All of them in one place, from a config of transformers 4 or 5."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise unimplemented("rope_parameters", given, "one set for all layers")
    rope = {
        "rope_theta": values.get("rope_theta", 10000.0),
        "original_max_position_embeddings": values["max_position_embeddings"],
    } | given
    if "original_max_position_embeddings" in values:
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    return rope


def parse_rope(values: dict[str, Any], head_dim: int) -> Rope:
    """Rounds to float32 where transformers does, since a position multiplies any difference."""
    rope = rope_parameters(values)
    refuse_options(rope)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _TYPES:
        raise unimplemented("rope_type", rope_type, ", ".join(map(repr, _TYPES)))

    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    powers = float(np.float32(number(rope, "rope_theta"))) ** exponents.astype(np.float64)
    if rope_type == "yarn":
        return _scale_as_yarn(powers.astype(np.float32), rope)
    inv_freq = 1 / powers.astype(np.float32)
    if rope_type == "linear":
        inv_freq /= number(rope, "factor")
    elif rope_type == "llama3":
        inv_freq = _scale_as_llama3(inv_freq, rope)
    return Rope(tuple(inv_freq.tolist()))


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


def _scale_as_yarn(powers: np.ndarray, rope: dict[str, Any]) -> Rope:
    """Peng et al., arXiv 2309.00071. Like Llama 3's, but the blend is linear in the channel."""
    for key in _NOT_IN_TRANSFORMERS:
        if rope.get(key) not in (None, 1):
            raise unimplemented(key, rope[key], "1")
    rope = {"beta_fast": 32, "beta_slow": 1} | {k: v for k, v in rope.items() if v is not None}
    factor, theta, pairs = number(rope, "factor"), number(rope, "rope_theta"), len(powers)
    if theta <= 1:
        raise ValueError(f"rope_theta must exceed 1 under YaRN, got {theta}")

    def pair_with(rotations: float) -> float:
        """The pair of channels that makes so many rotations within the original context."""
        original = size(rope, "original_max_position_embeddings")
        return pairs * (math.log(original) - math.log(2 * math.pi * rotations)) / math.log(theta)

    first, last = pair_with(number(rope, "beta_fast")), pair_with(number(rope, "beta_slow"))
    if flag({"truncate": True} | rope, "truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)).clip(0, 1)
    inv_freq = 1 / (factor * powers) * (1 - kept) + 1 / powers * kept
    return Rope(tuple(inv_freq.tolist()), _attention_factor(rope))


def _attention_factor(rope: dict[str, Any]) -> float:
    if "attention_factor" in rope:
        return number(rope, "attention_factor")
    growth = 0.1 * math.log(max(number(rope, "factor"), 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * number(rope, "mscale")) / (1 + growth * number(rope, "mscale_all_dim"))
    return 1 + growth
