"""Where Llama, Qwen2 and Qwen3 checkpoints keep a decoder's weights."""

import numpy as np

from specjax._checkpoint import Checkpoint
from specjax._reader import Reader
from specjax.models._config import Config, read_config
from specjax.models._decoder import Decoder, Layer


def load(reader: Reader) -> Decoder:
    config = read_config(reader.checkpoint)
    vocabulary = config.hidden_size, config.vocab_size
    tied = config.tied and not _has_own_head(reader.checkpoint, config)
    decoder = Decoder(
        config,
        reader.matrix("model.", ["embed_tokens"], *vocabulary),
        [_read_layer(reader, config, f"model.layers.{i}.") for i in range(config.layers)],
        reader.scale("model.norm", config.hidden_size),
        None if tied else reader.matrix("", ["lm_head"], *vocabulary),
        reader.implementation,
    )
    # Some checkpoints store the rotary frequencies, or a tied head, as well.
    reader.refuse_unread(lambda name: name.endswith(("rotary_emb.inv_freq", "lm_head.weight")))
    return decoder


def _has_own_head(checkpoint: Checkpoint, config: Config) -> bool:
    """transformers leaves a stored head that differs from the embedding untied, config or no."""
    names, shape = (
        ("lm_head.weight", "model.embed_tokens.weight"),
        (config.vocab_size, config.hidden_size),
    )
    if names[0] not in checkpoint.tensor_names:
        return False
    head, embedding = (checkpoint.tensor(name, shape).view(np.uint8) for name in names)
    return not np.array_equal(head, embedding)


def _read_layer(reader: Reader, config: Config, prefix: str) -> Layer:
    hidden, wide, dim = config.hidden_size, reader.split(config.intermediate_size), config.head_dim
    queries, keys = (heads * dim for heads in reader.heads(config.heads, config.kv_heads))
    attention, mlp = f"{prefix}self_attn.", f"{prefix}mlp."
    qkv, gate_up = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]
    return Layer(
        attention_norm=reader.scale(f"{prefix}input_layernorm", hidden),
        qkv=reader.matrix(attention, qkv, hidden, queries, keys, keys, bias=config.qkv_bias),
        query_norm=reader.scale(f"{attention}q_norm", dim) if config.qk_norm else None,
        key_norm=reader.scale(f"{attention}k_norm", dim) if config.qk_norm else None,
        attention_out=reader.matrix(
            attention, ["o_proj"], queries, hidden, bias=config.output_bias
        ),
        mlp_norm=reader.scale(f"{prefix}post_attention_layernorm", hidden),
        gate_up=reader.matrix(mlp, gate_up, hidden, wide, wide, bias=config.mlp_bias, gated=True),
        down=reader.matrix(mlp, ["down_proj"], wide, hidden, bias=config.mlp_bias),
    )
