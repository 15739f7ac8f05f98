"""Parses single values of a config, and names the key where one is wrong."""

import math
from typing import Any

from specjax._checkpoint import scaled

Values = dict[str, Any]  # a config.json, or an object in it

# Keys that change a model's result, with the values under which they do not. Null is always one.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "attention_chunk_size": (0,),
    "dual_chunk_attention_config": ({},),
    "per_layer_config": ({},),
    "quantization": ({},),
    "quantization_config": ({},),
}
# Far beyond any model. A config is parsed before the tensors' shapes can contradict it, and these
# sizes decide how much time and memory that takes.
_LARGEST = {
    **dict.fromkeys(["vocab_size", "draft_vocab_size", "intermediate_size"], 1 << 24),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 1 << 24),
    **dict.fromkeys(["num_experts", "num_local_experts"], 1 << 12),
    **dict.fromkeys(["hidden_size", "target_hidden_size"], 1 << 20),
    **dict.fromkeys(["num_hidden_layers", "num_target_layers"], 1 << 12),
    **dict.fromkeys(["num_attention_heads", "head_dim", "linear_conv_kernel_dim"], 1 << 12),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1 << 12),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 1 << 12),
}


def refuse_options(values: Values) -> None:
    for key, implemented in _IMPLEMENTED.items():
        value = values.get(key)
        if key == "quantization_config" and scaled.is_implemented(value):
            continue
        if value is not None and value not in implemented:
            if isinstance(value, dict):
                method = f" ({value['quant_method']})" if "quant_method" in value else ""
                raise ValueError(f"{key}{method} is not implemented")
            raise unimplemented(key, value, repr(implemented[0]))


def size(values: Values, key: str, *, default: int | None = None, least: int = 1) -> int:
    value = default if values.get(key) is None else values[key]
    if type(value) is not int or value < least:
        raise ValueError(f"{key} must be an integer of at least {least}, got {value!r}")
    if value > _LARGEST.get(key, value):
        raise ValueError(f"{key} must be at most {_LARGEST[key]:,}, got {value:,}")
    return value


def number(values: Values, key: str) -> float:
    value: Any = values.get(key)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, got {value!r}")
    return float(value)


def flag(values: Values, key: str) -> bool:
    value = values.get(key)
    if value not in (None, False, True):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return bool(value)


def section(saved: Values, key: str) -> Values:
    """A nested object of a config; empty if it is absent."""
    values = saved.get(key) or {}
    if not isinstance(values, dict):
        raise ValueError(f"{key} must be an object, got {values!r}")
    return values


def layer_types(values: Values, known: tuple[str, ...]) -> list[str]:
    layers, types = size(values, "num_hidden_layers"), values["layer_types"]
    for layer_type in types if isinstance(types, list) else [types]:
        if layer_type not in known:
            raise unimplemented("layer_types", layer_type, ", ".join(map(repr, known)))
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(f"layer_types must be a list with one entry for each of {layers} layers")
    return types


def unimplemented(key: str, value: Any, implemented: str) -> ValueError:
    return ValueError(f"{key}={value!r} is not implemented (specjax has {implemented})")
