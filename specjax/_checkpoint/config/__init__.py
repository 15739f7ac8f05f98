"""Reads a decoder's architecture from a checkpoint, and refuses what is not implemented."""

import dataclasses
from typing import Any

from specjax._checkpoint.config.families import text_config, windows
from specjax._checkpoint.config.fields import flag, number, refuse_options, size, unimplemented
from specjax._checkpoint.config.qwen3_5 import DeltaConfig, as_qwen3, delta_config, rotary_dim
from specjax._checkpoint.config.rope import gemma_frequencies, rope_frequencies
from specjax._checkpoint.files import Checkpoint


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything but the weights that decides what a decoder computes."""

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
    windows: tuple[int | None, ...] = ()
    """How many positions each layer sees, or None for all. Empty if no layer has a window."""
    window_frequencies: tuple[float, ...] | None = None
    """In place of `rope_frequencies`, for the layers with a window."""
    gelu: bool = False
    """Whether the MLP's gate is GELU, in its tanh form, and not SiLU."""
    output_norms: bool = False
    """Whether the results of attention and of the MLP are normalised before they are added."""
    norm_offset: float = 0.0
    """What a norm's scale exceeds its stored weight by."""
    embedding_scale: float | None = None
    score_scale: float | None = None
    """In place of `head_dim ** -0.5`."""
    rotary_dim: int | None = None
    """How many of a head's channels turn, if not all. The other frequencies are 0."""
    delta: DeltaConfig | None = None

    def frequencies_for(self, window: int | None) -> tuple[float, ...]:
        return (None if window is None else self.window_frequencies) or self.rope_frequencies


_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")


def read_config(checkpoint: Checkpoint) -> Config:
    """Reads config.json, as transformers 4 or 5 saves it, and generation_config.json."""
    saved = checkpoint.config()
    generation = checkpoint.json("generation_config.json") or {}
    try:
        return parse(saved, generation)
    except ValueError as error:
        raise ValueError(f"cannot load {checkpoint.name}: {error}") from None


def parse(saved: dict[str, Any], generation: dict[str, Any]) -> Config:
    family, values = text_config(saved)
    if family == "qwen3_5_text":
        return _as_qwen3_5(_parse("qwen3", as_qwen3(values), generation), values)
    return _parse(family, values, generation)


def _parse(family: str, values: dict[str, Any], generation: dict[str, Any]) -> Config:
    gemma = family == "gemma3_text"
    refuse_options(values)
    key = "hidden_activation" if gemma else "hidden_act"
    if values[key] not in (None, *_ACTIVATIONS):
        raise unimplemented(key, values[key], ", ".join(map(repr, _ACTIVATIONS)))

    vocab_size = size(values, "vocab_size")
    hidden_size = size(values, "hidden_size")
    heads = size(values, "num_attention_heads")
    kv_heads = size(values, "num_key_value_heads", default=heads)
    head_dim = size(values, "head_dim", default=hidden_size // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even, got {head_dim}")

    # Most families fix some of their biases, whatever the config says.
    attention_bias = family in ("llama", "qwen3", "gemma3_text") and flag(values, "attention_bias")
    config = Config(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=size(values, "intermediate_size"),
        layers=size(values, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=number(values, "rms_norm_eps"),
        max_context=size(values, "max_position_embeddings"),
        tied=flag(values, "tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and flag(values, "mlp_bias"),
        qk_norm=gemma or family == "qwen3",
        rope_frequencies=gemma_frequencies(values, head_dim, "full_attention")
        if gemma
        else rope_frequencies(values, head_dim),
        eos_token_ids=eos_token_ids(values, generation, vocab_size),
        windows=windows(values, family),
        gelu=values[key] == "gelu_pytorch_tanh" or (gemma and values[key] is None),
    )
    return _as_gemma(config, values) if gemma else config


def _as_gemma(config: Config, values: dict[str, Any]) -> Config:
    return dataclasses.replace(
        config,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        score_scale=number(values, "query_pre_attn_scalar") ** -0.5,
        window_frequencies=gemma_frequencies(values, config.head_dim, "sliding_attention"),
    )


def _as_qwen3_5(config: Config, values: dict[str, Any]) -> Config:
    turned = rotary_dim(values, config.head_dim)
    still = (0.0,) * ((config.head_dim - turned) // 2)
    return dataclasses.replace(
        config,
        norm_offset=1.0,
        rotary_dim=turned,
        rope_frequencies=rope_frequencies(as_qwen3(values), turned) + still,
        delta=delta_config(values),
    )


def eos_token_ids(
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
