"""Qwen3.5: Gated DeltaNet in most layers, and gated attention with partial RoPE in the rest."""

import dataclasses

import numpy as np

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, layer_types, number, size, unimplemented
from specjax._checkpoint.config.rope import parse_rope
from specjax._checkpoint.families.base import Family, read_mlp
from specjax._checkpoint.families.qwen import Qwen3
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors, split_fused, subtract_one
from specjax._checkpoint.reader import Reader
from specjax._nn.delta_net import DeltaMixer, DeltaNet
from specjax._nn.layer import Attention, Layer
from specjax._sharding.shard_spec import ShardSpec

# transformers reads only the first, and always computes what the others say here.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
}
# A GGUF file has the MTP head as one more layer, with these tensors beside the usual ones.
_GGUF_MTP_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


@dataclasses.dataclass(frozen=True)
class DeltaConfig:
    """The sizes of a Gated DeltaNet, and for each of a model's `layers` whether it has one."""

    layers: tuple[bool, ...]
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    width: int  # of the convolution, in tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3_5Config(Config):
    delta: DeltaConfig


class Qwen3_5(Qwen3):
    model_type, architecture = "qwen3_5_text", "Qwen3_5ForCausalLM"
    multimodal_architecture, multimodal_tied = "Qwen3_5ForConditionalGeneration", False
    ignored = "visual.", "mtp."
    defaults = Family.defaults | {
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
    gguf_names = Family.gguf_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "attn_qkv_gate": "linear_attn.in_proj_qkvz",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta_alpha": "linear_attn.in_proj_ba",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt": "linear_attn.dt",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        **{name: name for name in _GGUF_MTP_NAMES},
    }

    def parse(self, values: Values) -> Config:
        config = super().parse(_as_qwen3(values))
        rotary = _rotary_dim(values, config.head_dim)
        unrotated = (0.0,) * ((config.head_dim - rotary) // 2)
        rope = parse_rope(_as_qwen3(values), rotary)
        rope = dataclasses.replace(rope, inv_freq=rope.inv_freq + unrotated)
        config = dataclasses.replace(config, norm_offset=1.0, rotary_dim=rotary, rope=rope)
        return Qwen3_5Config(**vars(config), delta=_parse_delta(values))

    def read_layer(self, reader: Reader, config: Qwen3_5Config, prefix: str, index: int) -> Layer:
        if not config.delta.layers[index]:
            return read_gated_layer(reader, config, prefix)
        hidden, delta, net = config.hidden_size, config.delta, f"{prefix}linear_attn."
        heads, key_heads = reader.heads(delta.heads, delta.key_heads)
        keys, values = key_heads * delta.key_dim, heads * delta.value_dim
        channels = keys + keys + values
        into = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]
        mixer = DeltaMixer(
            norm=reader.scale(f"{prefix}input_layernorm", hidden, config.norm_offset),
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
        )
        return Layer(mixer, read_mlp(reader, config, prefix))

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        largest = max(size for tensor in tensors.values() for size in tensor.shape)
        heads = metadata.size("ssm.time_step_rank", largest)
        key_heads = metadata.size("ssm.group_count", heads)
        mtp_layers = metadata.get("nextn_predict_layers", int, 0)
        layers = values["num_hidden_layers"] - mtp_layers
        recurrent = metadata.array("attention.recurrent_layers", int, [])[:layers]
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        return values | {
            "num_hidden_layers": layers,
            "mtp_num_hidden_layers": mtp_layers,
            "layer_types": kinds or None,
            "full_attention_interval": metadata.get("full_attention_interval", int, 4),
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": metadata.size("ssm.state_size", largest // key_heads),
            "linear_value_head_dim": metadata.size("ssm.inner_size", largest) // heads,
            "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel", largest),
        }

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        own = "linear_attn.norm.weight"
        tensors = subtract_one(tensors, lambda k: k.endswith("norm.weight") and own not in k)
        tensors = _delta_from_gguf(tensors, _parse_delta(values))
        if not values["mtp_num_hidden_layers"]:
            return tensors
        last = f"model.layers.{values['num_hidden_layers']}."
        return {_mtp_name(name, last): tensor for name, tensor in tensors.items()}


def read_gated_layer(reader: Reader, config: Config, prefix: str) -> Layer:
    """An attention layer, whose `q_proj` holds a query and then a gate for each head."""
    hidden, dim, bias = config.hidden_size, config.head_dim, config.qkv_bias
    heads, kv_heads = reader.heads(config.heads, config.kv_heads)
    attention, order = f"{prefix}self_attn.", _channel_order(config)
    sizes = heads.each(2 * dim, order), kv_heads.each(dim, order), kv_heads * dim
    gates, channels = heads.each(2 * dim, range(dim, 2 * dim)), ShardSpec.whole(dim, order)
    mixer = Attention(
        norm=reader.scale(f"{prefix}input_layernorm", hidden, config.norm_offset),
        qkv=reader.matrix(attention, ["q_proj", "k_proj", "v_proj"], hidden, *sizes, bias=bias),
        query_norm=reader.scale(f"{attention}q_norm", channels, config.norm_offset),
        key_norm=reader.scale(f"{attention}k_norm", channels, config.norm_offset),
        gate=reader.matrix(attention, ["q_proj"], hidden, gates, bias=bias),
        out=reader.matrix(attention, ["o_proj"], heads * dim, hidden, bias=bias),
    )
    return Layer(mixer, read_mlp(reader, config, prefix))


def _channel_order(config: Config) -> list[int]:
    """For each channel of a query or a key, the stored channel that it is read from.

    RoPE rotates the first `rotary_dim` channels, half with half. `attention` pairs halves of the
    whole head, so those channels move to the front of each half. No score changes.
    """
    rotary = config.rotary_dim or config.head_dim
    rotated, fixed = range(rotary), range(rotary, config.head_dim)
    half, rest = len(rotated) // 2, len(fixed) // 2
    return [*rotated[:half], *fixed[:rest], *rotated[half:], *fixed[rest:]]


def _as_qwen3(values: Values) -> Values:
    """The config without what Qwen3.5 adds to Qwen3's."""
    for key, implemented in _FIXED.items():
        if values.get(key) not in (None, *implemented):
            raise unimplemented(key, values[key], repr(implemented[0]))
    whole = {"partial_rotary_factor": None}
    keys = (key for key in ("rope_scaling", "rope_parameters") if isinstance(values.get(key), dict))
    ropes = {key: values[key] | whole for key in keys if values[key]}
    return values | whole | ropes | {"layer_types": None, "sliding_window": None}


def _rotary_dim(values: Values, head_dim: int) -> int:
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    factor = number(values | rope, "partial_rotary_factor")
    rotary = int(head_dim * factor)
    if factor > 1 or rotary == 0 or rotary % 2:
        raise ValueError(
            f"partial_rotary_factor={factor} must select an even number of a head's "
            f"{head_dim} channels, got {rotary}"
        )
    return rotary


def _parse_delta(values: Values) -> DeltaConfig:
    key_heads, heads = size(values, "linear_num_key_heads"), size(values, "linear_num_value_heads")
    if heads % key_heads:
        raise ValueError(
            f"linear_num_key_heads={key_heads} must divide linear_num_value_heads={heads}"
        )
    if values.get("layer_types") is not None:
        kinds = layer_types(values, ("linear_attention", "full_attention"))
        layers = tuple(kind == "linear_attention" for kind in kinds)
    else:
        interval = size(values, "full_attention_interval")
        layers = tuple((i + 1) % interval != 0 for i in range(size(values, "num_hidden_layers")))
    if all(layers):
        raise unimplemented("layer_types", "linear_attention", "at least one 'full_attention'")
    keys = "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"
    return DeltaConfig(layers, key_heads, heads, *(size(values, key) for key in keys))


def _delta_from_gguf(tensors: GgufTensors, delta: DeltaConfig) -> GgufTensors:
    """The file has each key head's first value head, then each one's second, and so on."""
    keys, values = 2 * delta.key_heads * delta.key_dim, delta.heads * delta.value_dim
    tensors = split_fused(tensors, "in_proj_qkvz", in_proj_qkv=keys + values, in_proj_z=values)
    tensors = split_fused(tensors, "in_proj_ba", in_proj_b=delta.heads, in_proj_a=delta.heads)
    heads = np.arange(delta.heads).reshape(-1, delta.key_heads).T.ravel()
    rows = np.arange(values).reshape(delta.heads, -1)[heads].ravel()
    channels = np.concatenate([np.arange(keys), keys + rows])
    result = {}
    for name, tensor in tensors.items():
        match name.partition(".linear_attn.")[2]:
            case "in_proj_qkv.weight":
                tensor = tensor.reorder(channels)
            case "in_proj_z.weight":
                tensor = tensor.reorder(rows)
            case "in_proj_a.weight" | "in_proj_b.weight":
                tensor = tensor.reorder(heads)
            case "conv1d.weight":
                tensor = tensor.reorder(channels).map(lambda weights: weights[:, None])
            case "A_log":
                tensor = tensor.reorder(heads).map(_log_of_rate)
            case "dt.bias":
                name, tensor = name.replace("dt.bias", "dt_bias"), tensor.reorder(heads)
            case "out_proj.weight" if delta.heads != delta.key_heads:
                tensor = tensor.reorder_inputs(heads, delta.value_dim)
        result[name] = tensor
    return result


def _log_of_rate(stored: np.ndarray) -> np.ndarray:
    if not (stored < 0).all():
        raise ValueError("each ssm_a must hold negative numbers")
    return np.log(-stored)


def _mtp_name(name: str, layer: str) -> str:
    """The name in safetensors, for a tensor under the prefix `layer`."""
    if not name.startswith(layer):
        return name
    stem, _, kind = name.removeprefix(layer).rpartition(".")
    return f"mtp.{_GGUF_MTP_NAMES.get(stem, f'layers.0.{stem}')}.{kind}"
