"""What Qwen3.5's config adds to Qwen3's: recurrent layers, and heads that turn only in part."""

import dataclasses
from typing import Any

from specjax._checkpoint.config.fields import layer_types, number, size, unimplemented

_LAYER_TYPES = ("linear_attention", "full_attention")
# transformers reads only the first, and always computes what the others say here.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
}


@dataclasses.dataclass(frozen=True)
class DeltaConfig:
    """The sizes of a Gated DeltaNet, and for each of a model's `layers` whether it has one."""

    layers: tuple[bool, ...]
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    width: int
    """Of the convolution, in tokens."""


def as_qwen3(values: dict[str, Any]) -> dict[str, Any]:
    """The config without what this module reads."""
    for key, implemented in _FIXED.items():
        if values.get(key) not in (None, *implemented):
            raise unimplemented(key, values[key], repr(implemented[0]))
    whole = {"partial_rotary_factor": None}
    keys = (key for key in ("rope_scaling", "rope_parameters") if isinstance(values.get(key), dict))
    ropes = {key: values[key] | whole for key in keys if values[key]}
    return values | whole | ropes | {"layer_types": None, "sliding_window": None}


def rotary_dim(values: dict[str, Any], head_dim: int) -> int:
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    factor = number(values | rope, "partial_rotary_factor")
    turned = int(head_dim * factor)
    if factor > 1 or turned == 0 or turned % 2:
        raise ValueError(
            f"partial_rotary_factor={factor} must select an even number of a head's "
            f"{head_dim} channels, got {turned}"
        )
    return turned


def delta_config(values: dict[str, Any]) -> DeltaConfig:
    key_heads, heads = size(values, "linear_num_key_heads"), size(values, "linear_num_value_heads")
    if heads % key_heads:
        raise ValueError(
            f"linear_num_key_heads={key_heads} must divide linear_num_value_heads={heads}"
        )
    layers = _recurrent_layers(values)
    if all(layers):
        raise unimplemented("layer_types", "linear_attention", "at least one 'full_attention'")
    keys = "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"
    return DeltaConfig(layers, key_heads, heads, *(size(values, key) for key in keys))


def _recurrent_layers(values: dict[str, Any]) -> tuple[bool, ...]:
    if values.get("layer_types") is not None:
        return tuple(kind == "linear_attention" for kind in layer_types(values, _LAYER_TYPES))
    interval = size(values, "full_attention_interval")
    return tuple((i + 1) % interval != 0 for i in range(size(values, "num_hidden_layers")))
