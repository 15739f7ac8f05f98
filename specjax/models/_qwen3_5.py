"""Where Qwen3.5's checkpoints keep the text model's weights."""

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.qwen3_5 import DeltaConfig
from specjax._checkpoint.layers import read_gated_layer, read_mlp
from specjax._checkpoint.reader import Reader
from specjax._nn.delta_net import DeltaNet
from specjax._nn.layer import Layer
from specjax.models import _llama
from specjax.models._decoder import Decoder
from specjax.models._hybrid import DeltaLayer, HybridDecoder


def load(reader: Reader) -> Decoder:
    return _llama.read_decoder(reader, HybridDecoder, _read_layers, others=("visual.", "mtp."))


def _read_layers(reader: Reader, config: Config, prefixes: list[str]) -> list[Layer | DeltaLayer]:
    assert config.delta is not None
    return [
        _read_delta_layer(reader, config, config.delta, prefix)
        if recurrent
        else read_gated_layer(reader, config, prefix)
        for prefix, recurrent in zip(prefixes, config.delta.layers, strict=True)
    ]


def _read_delta_layer(
    reader: Reader, config: Config, delta: DeltaConfig, prefix: str
) -> DeltaLayer:
    hidden, net = config.hidden_size, f"{prefix}linear_attn."
    heads, key_heads = reader.heads(delta.heads, delta.key_heads)
    keys, values = key_heads * delta.key_dim, heads * delta.value_dim
    channels, into = keys + keys + values, ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]
    return DeltaLayer(
        input_norm=reader.scale(f"{prefix}input_layernorm", hidden, config.norm_offset),
        into=reader.matrix(net, into, hidden, channels, values, heads, heads),
        net=DeltaNet(
            convolution=reader.array(f"{net}conv1d.weight", channels, 1, delta.width),
            log_rate=reader.array(f"{net}A_log", heads),
            step_bias=reader.array(f"{net}dt_bias", heads),
            norm=reader.scale(f"{net}norm", delta.value_dim),  # the one norm without an offset
            key_dim=delta.key_dim,
            epsilon=config.norm_eps,
        ),
        out=reader.matrix(net, ["out_proj"], values, hidden),
        **read_mlp(reader, config, prefix),
    )
