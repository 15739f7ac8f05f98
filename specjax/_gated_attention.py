"""Where Qwen3.5 keeps an attention layer, for the model and for its multi-token prediction head."""

from specjax._config import Config
from specjax._layer import Layer
from specjax._layer_reader import read_mlp
from specjax._reader import Reader
from specjax._split import Split


def channel_order(config: Config) -> list[int]:
    """For each channel of a query or a key, the stored channel that it is read from.

    Qwen3.5 turns its first `rotary_dim` channels, half with half. `attention` pairs halves of the
    whole head, so those channels move to the front of each half. No score changes.
    """
    rotary = config.rotary_dim or config.head_dim
    turned, still = range(rotary), range(rotary, config.head_dim)
    half, rest = len(turned) // 2, len(still) // 2
    return [*turned[:half], *still[:rest], *turned[half:], *still[rest:]]


def read_gated_layer(reader: Reader, config: Config, prefix: str) -> Layer:
    """The layer at `prefix`, whose `q_proj` holds a query and then a gate for each head."""
    hidden, dim, bias = config.hidden_size, config.head_dim, config.qkv_bias
    heads, kv_heads = reader.heads(config.heads, config.kv_heads)
    attention, order = f"{prefix}self_attn.", channel_order(config)
    rows = heads.each(2 * dim, order), kv_heads.each(dim, order), kv_heads * dim
    gates, channels = heads.each(2 * dim, range(dim, 2 * dim)), Split.whole(dim, order)
    return Layer(
        attention_norm=reader.scale(f"{prefix}input_layernorm", hidden, config.norm_offset),
        qkv=reader.matrix(attention, ["q_proj", "k_proj", "v_proj"], hidden, *rows, bias=bias),
        query_norm=reader.scale(f"{attention}q_norm", channels, config.norm_offset),
        key_norm=reader.scale(f"{attention}k_norm", channels, config.norm_offset),
        attention_gate=reader.matrix(attention, ["q_proj"], hidden, gates, bias=bias),
        attention_out=reader.matrix(attention, ["o_proj"], heads * dim, hidden, bias=bias),
        **read_mlp(reader, config, prefix),
    )
