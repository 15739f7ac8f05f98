"""How many positions a model has."""

from typing import Any

_MOST = 2**31 - 1


def context_length(values: dict[str, Any]) -> int | None:
    """`max_position_embeddings`, or what scaled RoPE lengthens it to. None if it is not stated.

    Args:
        values: the text model's config. The command reads it before anything has checked it.
    """
    stated = values.get("max_position_embeddings")
    if type(stated) is not int:
        return None
    rope = values.get("rope_scaling") or values.get("rope_parameters")
    # Gemma 3's configs state the scaled length, as do all that scale in Llama 3's way.
    if not isinstance(rope, dict) or str(values.get("model_type")).startswith("gemma3"):
        return stated
    if rope.get("rope_type", rope.get("type")) not in ("linear", "yarn"):
        return stated
    key = "original_max_position_embeddings"
    original, factor = values.get(key) or rope.get(key) or stated, rope.get("factor")
    if type(original) is not int or not (isinstance(factor, int | float) and factor > 0):
        return stated
    return max(stated, int(min(original * factor, _MOST)))
