"""Reads a decoder's architecture from a checkpoint, and refuses what is not implemented."""

import dataclasses
import math
from typing import Any

import numpy as np

from specjax._checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything but the weights that decides what a Llama, Qwen2 or Qwen3 decoder computes."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_context: int
    tied: bool
    """Whether the output head is the embedding table."""
    qkv_bias: bool
    output_bias: bool
    """Whether attention's output projection has a bias. The output head never has one."""
    mlp_bias: bool
    qk_norm: bool
    rope_frequencies: tuple[float, ...]
    """The `head_dim / 2` inverse frequencies, scaled, each exact in float32."""
    eos_token_ids: tuple[int, ...]
    dtype: str
    """What the checkpoint says it is stored in, such as "bfloat16"."""


# What transformers assumes for an absent key. A null size is derived from the other sizes.
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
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
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

# Keys that change the arithmetic, with the values under which they do not. Null is always one.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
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


def read_config(checkpoint: Checkpoint) -> Config:
    """Reads config.json, as transformers 4 or 5 saves it, and generation_config.json."""
    saved = checkpoint.json("config.json")
    if saved is None:
        raise FileNotFoundError(f"{checkpoint.name} has no config.json")
    generation = checkpoint.json("generation_config.json") or {}
    try:
        return _parse(saved, generation)
    except ValueError as error:
        raise ValueError(f"cannot load {checkpoint.name}: {error}") from None


def _parse(saved: dict[str, Any], generation: dict[str, Any]) -> Config:
    family = _family(saved)
    values = _DEFAULTS[family] | saved
    _refuse_options(values)
    _refuse_sliding_windows(values, family)

    vocab_size = _size(values, "vocab_size")
    hidden_size = _size(values, "hidden_size")
    heads = _size(values, "num_attention_heads")
    kv_heads = _size(values, "num_key_value_heads", default=heads)
    head_dim = _size(values, "head_dim", default=hidden_size // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even, got {head_dim}")

    # Qwen2 and Qwen3 fix some of their biases, whatever the config says.
    attention_bias = family != "qwen2" and _flag(values, "attention_bias")
    return Config(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=_size(values, "intermediate_size"),
        layers=_size(values, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=_number(values, "rms_norm_eps"),
        max_context=_size(values, "max_position_embeddings"),
        tied=_flag(values, "tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and _flag(values, "mlp_bias"),
        qk_norm=family == "qwen3",
        rope_frequencies=tuple(_rope_frequencies(values, head_dim).tolist()),
        eos_token_ids=_eos_token_ids(values, generation, vocab_size),
        dtype=str(values.get("dtype") or values.get("torch_dtype") or "float32"),
    )


def _family(saved: dict[str, Any]) -> str:
    family = saved.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise _unimplemented("model_type", family, ", ".join(_DEFAULTS))
    decoder = f"{family.capitalize()}ForCausalLM"
    architectures = saved.get("architectures") or [decoder]
    # The first Llama checkpoints spell it LLaMAForCausalLM.
    if str(architectures).lower() != str([decoder]).lower():
        raise _unimplemented("architectures", architectures, decoder)
    return family


def _refuse_options(values: dict[str, Any]) -> None:
    for key, implemented in _IMPLEMENTED.items():
        value = values.get(key)
        if value is not None and value not in implemented:
            if isinstance(value, dict):
                method = f" ({value['quant_method']})" if "quant_method" in value else ""
                raise ValueError(f"{key}{method} is not implemented")
            raise _unimplemented(key, value, repr(implemented[0]))


def _refuse_sliding_windows(values: dict[str, Any], family: str) -> None:
    """Most Qwen configs name a window that no layer uses."""
    layer_types = values.get("layer_types")
    if layer_types is not None:
        for layer_type in layer_types if isinstance(layer_types, list) else [layer_types]:
            if layer_type != "full_attention":
                raise _unimplemented("layer_types", layer_type, "'full_attention'")
        return
    window = values.get("sliding_window")
    if window is None:
        return
    if family == "llama":
        # Llama's layers have no window, but transformers' cache obeys one.
        in_use = _size(values, "sliding_window") < _size(values, "max_position_embeddings")
    else:
        first = _size(values, "max_window_layers", least=0, default=0)
        in_use = _flag(values, "use_sliding_window") and first < _size(values, "num_hidden_layers")
    if in_use:
        raise _unimplemented("sliding_window", window, "full attention")


def _rope_frequencies(values: dict[str, Any], head_dim: int) -> np.ndarray:
    """Rounds to float32 where transformers does, since a position multiplies any difference."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise _unimplemented("rope_parameters", given, "one set for all layers")
    rope = {
        "rope_theta": values.get("rope_theta", 10000.0),
        "original_max_position_embeddings": values["max_position_embeddings"],
    } | given
    if "original_max_position_embeddings" in values:
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    _refuse_options(rope)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise _unimplemented("rope_type", rope_type, "'default', 'llama3'")

    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    powers = float(np.float32(_number(rope, "rope_theta"))) ** exponents.astype(np.float64)
    frequencies = 1 / powers.astype(np.float32)
    return _scale_as_llama3(frequencies, rope) if rope_type == "llama3" else frequencies


def _scale_as_llama3(frequencies: np.ndarray, rope: dict[str, Any]) -> np.ndarray:
    """Slows the waves longer than the original context, keeps the short ones, blends the rest."""
    factor = _number(rope, "factor")
    low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    if high <= low:
        raise ValueError(f"high_freq_factor={high} must exceed low_freq_factor={low}")
    # PyTorch divides a number by an array through the reciprocal, which rounds differently.
    wavelengths = (1 / frequencies) * (2 * math.pi)
    turns = (1 / wavelengths) * _size(rope, "original_max_position_embeddings")
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _eos_token_ids(
    values: dict[str, Any], generation: dict[str, Any], vocab_size: int
) -> tuple[int, ...]:
    given = generation.get("eos_token_id")
    if given is None:
        given = values.get("eos_token_id")
    if given is None:
        return ()
    ids = given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id must be an integer or a list of them, got {given!r}")
    # An id outside the vocabulary is never generated, so dropping it changes nothing.
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)


def _size(values: dict[str, Any], key: str, *, default: int | None = None, least: int = 1) -> int:
    value = default if values.get(key) is None else values[key]
    if type(value) is not int or value < least:
        raise ValueError(f"{key} must be an integer of at least {least}, got {value!r}")
    return value


def _number(values: dict[str, Any], key: str) -> float:
    value: Any = values.get(key)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, got {value!r}")
    return float(value)


def _flag(values: dict[str, Any], key: str) -> bool:
    value = values.get(key)
    if value not in (None, False, True):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return bool(value)


def _unimplemented(key: str, value: Any, implemented: str) -> ValueError:
    return ValueError(f"{key}={value!r} is not implemented (specjax has {implemented})")
