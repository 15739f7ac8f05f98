"""What transformers assumes for each family of models, and which of their layers have a window."""

from typing import Any

from specjax._checkpoint.config.fields import flag, layer_types, size, unimplemented

# What transformers assumes for an absent key. A null size is derived from the other sizes.
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_LLAMA = _COMMON | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_GEMMA = _COMMON | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_QWEN3_5 = _COMMON | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}

# By `model_type`: the class that transformers would build, and its defaults.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "mistral": ("MistralForCausalLM", _MISTRAL),
    "ministral": ("MinistralForCausalLM", _MISTRAL),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _QWEN3_5),
}
# Those that carry a vision tower: the class, and the family of the text model inside.
_WITH_VISION = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
}
MODEL_TYPES = (*_FAMILIES, *_WITH_VISION)


def text_config(saved: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text model's family, and its config with the defaults filled in."""
    family = saved.get("model_type")
    if family not in MODEL_TYPES:
        raise unimplemented("model_type", family, ", ".join(MODEL_TYPES))
    if family in _FAMILIES:
        _check_class(saved, _FAMILIES[family][0])
        return family, _FAMILIES[family][1] | saved

    wrapper, family = _WITH_VISION[family]
    _check_class(saved, wrapper)
    text = saved.get("text_config")
    if not isinstance(text, dict):
        raise ValueError(f"text_config must be an object, got {text!r}")
    if text.get("model_type", family) != family:
        raise unimplemented("text_config.model_type", text["model_type"], family)
    # What the outer config says of the whole checkpoint comes first.
    keys = "eos_token_id", "tie_word_embeddings", "quantization", "quantization_config"
    outer = {key: saved[key] for key in keys if saved.get(key) is not None}
    tied = {} if family == "qwen3_5_text" else {"tie_word_embeddings": True}
    return family, _FAMILIES[family][1] | text | tied | outer


def windows(values: dict[str, Any], family: str) -> tuple[int | None, ...]:
    """Each layer's window, or () if none has one. Most Qwen configs name one and never use it."""
    layers = size(values, "num_hidden_layers")
    if values.get("layer_types") is None:
        sliding = [_slides(values, family, layer) for layer in range(layers)]
    else:
        known = (
            ("full_attention",) if family == "llama" else ("full_attention", "sliding_attention")
        )
        sliding = [kind == "sliding_attention" for kind in layer_types(values, known)]
    if not any(sliding):
        return ()
    window = size(values, "sliding_window")
    if family == "llama":
        raise unimplemented("sliding_window", window, "full attention for Llama")
    if family.startswith("qwen") and not flag(values, "use_sliding_window"):
        raise ValueError("layer_types has 'sliding_attention', but use_sliding_window is not set")
    # A longer window hides nothing, and might not fit int32.
    window = min(window, size(values, "max_position_embeddings"))
    return tuple(window if slides else None for slides in sliding)


def _slides(values: dict[str, Any], family: str, layer: int) -> bool:
    if family == "gemma3_text":
        return (layer + 1) % size(values, "sliding_window_pattern") != 0
    if values.get("sliding_window") is None:
        return False
    if family == "llama":
        # Llama's layers have no window, but transformers' cache obeys one.
        return size(values, "sliding_window") < size(values, "max_position_embeddings")
    if family.startswith("qwen"):
        first = size(values, "max_window_layers", least=0, default=0)
        return flag(values, "use_sliding_window") and layer >= first
    return True


def _check_class(saved: dict[str, Any], expected: str) -> None:
    architectures = saved.get("architectures") or [expected]
    # The first Llama checkpoints spell it LLaMAForCausalLM.
    if str(architectures).lower() != str([expected]).lower():
        raise unimplemented("architectures", architectures, expected)
