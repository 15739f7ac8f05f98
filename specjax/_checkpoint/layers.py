"""Where checkpoints keep an attention layer, for models and for draft heads."""

from typing import Any

import jax

from specjax._checkpoint.config import Config
from specjax._checkpoint.reader import Reader
from specjax._nn.layer import Layer
from specjax._sharding.shard_spec import ShardSpec


def read_layer(reader: Reader, config: Config, prefix: str, inputs: int | None = None) -> Layer:
    """Llama's, or a relative's. `inputs` is the width that attention reads, if not the hidden."""
    hidden, dim, attention = config.hidden_size, config.head_dim, f"{prefix}self_attn."
    queries, keys = (heads * dim for heads in reader.heads(config.heads, config.kv_heads))
    qkv, sizes = ["q_proj", "k_proj", "v_proj"], (inputs or hidden, queries, keys, keys)

    def norm(name: str, size: int = hidden) -> jax.Array:
        return reader.scale(prefix + name, size, config.norm_offset)

    return Layer(
        attention_norm=norm("input_layernorm"),
        qkv=reader.matrix(attention, qkv, *sizes, bias=config.qkv_bias),
        query_norm=norm("self_attn.q_norm", dim) if config.qk_norm else None,
        key_norm=norm("self_attn.k_norm", dim) if config.qk_norm else None,
        attention_out=reader.matrix(
            attention, ["o_proj"], queries, hidden, bias=config.output_bias
        ),
        attention_out_norm=norm("post_attention_layernorm") if config.output_norms else None,
        **read_mlp(reader, config, prefix),
    )


def read_gated_layer(reader: Reader, config: Config, prefix: str) -> Layer:
    """Qwen3.5's, whose `q_proj` holds a query and then a gate for each head."""
    hidden, dim, bias = config.hidden_size, config.head_dim, config.qkv_bias
    heads, kv_heads = reader.heads(config.heads, config.kv_heads)
    attention, order = f"{prefix}self_attn.", _channel_order(config)
    rows = heads.each(2 * dim, order), kv_heads.each(dim, order), kv_heads * dim
    gates, channels = heads.each(2 * dim, range(dim, 2 * dim)), ShardSpec.whole(dim, order)
    return Layer(
        attention_norm=reader.scale(f"{prefix}input_layernorm", hidden, config.norm_offset),
        qkv=reader.matrix(attention, ["q_proj", "k_proj", "v_proj"], hidden, *rows, bias=bias),
        query_norm=reader.scale(f"{attention}q_norm", channels, config.norm_offset),
        key_norm=reader.scale(f"{attention}k_norm", channels, config.norm_offset),
        attention_gate=reader.matrix(attention, ["q_proj"], hidden, gates, bias=bias),
        attention_out=reader.matrix(attention, ["o_proj"], heads * dim, hidden, bias=bias),
        **read_mlp(reader, config, prefix),
    )


def read_mlp(reader: Reader, config: Config, prefix: str) -> dict[str, Any]:
    """The fields of a `Layer` for its second half."""
    hidden, wide = config.hidden_size, reader.split(config.intermediate_size)
    mlp, gate_up, bias = f"{prefix}mlp.", ["gate_proj", "up_proj"], config.mlp_bias

    def norm(name: str) -> jax.Array:
        return reader.scale(prefix + name, hidden, config.norm_offset)

    # Gemma's `post_attention_layernorm` is on attention's result; Llama's is on the MLP's input.
    outputs = config.output_norms
    return {
        "mlp_norm": norm("pre_feedforward_layernorm" if outputs else "post_attention_layernorm"),
        "gate_up": reader.matrix(mlp, gate_up, hidden, wide, wide, bias=bias, gated=True),
        "down": reader.matrix(mlp, ["down_proj"], wide, hidden, bias=bias),
        "mlp_out_norm": norm("post_feedforward_layernorm") if outputs else None,
    }


def _channel_order(config: Config) -> list[int]:
    """For each channel of a query or a key, the stored channel that it is read from.

    Qwen3.5 turns its first `rotary_dim` channels, half with half. `attention` pairs halves of the
    whole head, so those channels move to the front of each half. No score changes.
    """
    rotary = config.rotary_dim or config.head_dim
    turned, still = range(rotary), range(rotary, config.head_dim)
    half, rest = len(turned) // 2, len(still) // 2
    return [*turned[:half], *still[:rest], *turned[half:], *still[rest:]]
