"""Where the checkpoints of Llama and its relatives keep a decoder's weights."""

import jax
import numpy as np

from specjax._checkpoint import Checkpoint
from specjax._config import Config, read_config
from specjax._layer import Layer
from specjax._reader import Reader
from specjax.models._decoder import Decoder

# The prefixes of the text model and of its head: alone, and in two layouts beside a vision tower.
_LAYOUTS = {"model.": "", "language_model.model.": "language_model.", "model.language_model.": ""}
_VISION = "vision_tower.", "multi_modal_projector."


def load(reader: Reader) -> Decoder:
    checkpoint, config = reader.checkpoint, read_config(reader.checkpoint)
    stored = checkpoint.tensor_names
    body = next((body for body in _LAYOUTS if f"{body}embed_tokens.weight" in stored), "model.")
    embedding, head = f"{body}embed_tokens", f"{_LAYOUTS[body]}lm_head"
    vocabulary = config.hidden_size, config.vocab_size
    tied = config.tied and not _has_own_head(checkpoint, config, head, embedding)
    decoder = Decoder(
        config,
        reader.matrix("", [embedding], *vocabulary),
        [_read_layer(reader, config, f"{body}layers.{i}.") for i in range(config.layers)],
        reader.scale(f"{body}norm", config.hidden_size, config.norm_offset),
        None if tied else reader.matrix("", [head], *vocabulary),
        reader.implementation,
    )
    reader.refuse_unread(_is_harmless)
    return decoder


def _is_harmless(name: str) -> bool:
    """Some checkpoints store the rotary frequencies, a tied head or a vision tower as well."""
    spare = name.endswith(("rotary_emb.inv_freq", "lm_head.weight"))
    return spare or name.removeprefix("model.").startswith(_VISION)


def _has_own_head(checkpoint: Checkpoint, config: Config, head: str, embedding: str) -> bool:
    """transformers leaves a stored head that differs from the embedding untied, config or no."""
    if f"{head}.weight" not in checkpoint.tensor_names:
        return False
    shape = config.vocab_size, config.hidden_size
    both = (checkpoint.tensor(f"{name}.weight", shape).view(np.uint8) for name in (head, embedding))
    return not np.array_equal(*both)


def _read_layer(reader: Reader, config: Config, prefix: str) -> Layer:
    hidden, wide, dim = config.hidden_size, reader.split(config.intermediate_size), config.head_dim
    queries, keys = (heads * dim for heads in reader.heads(config.heads, config.kv_heads))
    attention, mlp = f"{prefix}self_attn.", f"{prefix}mlp."
    qkv, gate_up = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]

    def norm(name: str, size: int = hidden) -> jax.Array:
        return reader.scale(prefix + name, size, config.norm_offset)

    # Gemma's `post_attention_layernorm` is on attention's result; Llama's is on the MLP's input.
    outputs = config.output_norms
    return Layer(
        attention_norm=norm("input_layernorm"),
        qkv=reader.matrix(attention, qkv, hidden, queries, keys, keys, bias=config.qkv_bias),
        query_norm=norm("self_attn.q_norm", dim) if config.qk_norm else None,
        key_norm=norm("self_attn.k_norm", dim) if config.qk_norm else None,
        attention_out=reader.matrix(
            attention, ["o_proj"], queries, hidden, bias=config.output_bias
        ),
        attention_out_norm=norm("post_attention_layernorm") if outputs else None,
        mlp_norm=norm("pre_feedforward_layernorm" if outputs else "post_attention_layernorm"),
        gate_up=reader.matrix(mlp, gate_up, hidden, wide, wide, bias=config.mlp_bias, gated=True),
        down=reader.matrix(mlp, ["down_proj"], wide, hidden, bias=config.mlp_bias),
        mlp_out_norm=norm("post_feedforward_layernorm") if outputs else None,
    )
