"""What families have in common: the config keys and tensor names that began with Llama."""

from typing import Any, ClassVar

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.context import context_length
from specjax._checkpoint.config.fields import (
    Values,
    flag,
    layer_types,
    number,
    refuse_options,
    size,
    unimplemented,
)
from specjax._checkpoint.config.rope import parse_rope
from specjax._checkpoint.families.experts import read_experts
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors, split_fused
from specjax._checkpoint.reader import Reader
from specjax._nn.experts import Experts
from specjax._nn.layer import Attention, Layer, Mlp
from specjax._nn.rope import Rope
from specjax._util.checks import INT32

_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")


class Family:
    """A subclass overrides what its models do differently."""

    model_type: str
    architecture: str  # the class that transformers would build
    multimodal_architecture: str  # likewise, for a checkpoint with a vision tower
    multimodal_tied = True  # whether that class ties the output head whatever `text_config` says
    ignored: tuple[str, ...] = "vision_tower.", "multi_modal_projector."  # prefixes of tensors
    has_experts = False
    activation_key = "hidden_act"
    layer_types: tuple[str, ...] = "full_attention", "sliding_attention"
    # What transformers assumes for an absent key. A null size is derived, and a null flag is off.
    defaults: ClassVar[Values] = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
    }
    # For each name within a layer of a GGUF file, the name in safetensors.
    gguf_names: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def parse(self, values: Values) -> Config:
        """`values` is the text model's config, with the defaults filled in."""
        refuse_options(values)
        if (activation := values[self.activation_key]) not in (None, *_ACTIVATIONS):
            raise unimplemented(self.activation_key, activation, ", ".join(map(repr, _ACTIVATIONS)))
        vocab_size, hidden_size = size(values, "vocab_size"), size(values, "hidden_size")
        heads = size(values, "num_attention_heads")
        kv_heads = size(values, "num_key_value_heads", default=heads)
        head_dim = size(values, "head_dim", default=hidden_size // heads)
        if heads % kv_heads:
            raise ValueError(
                f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}"
            )
        if head_dim % 2:
            raise ValueError(f"head_dim must be even, got {head_dim}")
        return Config(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=size(values, "intermediate_size"),
            layers=size(values, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=number(values, "rms_norm_eps"),
            max_context=max(size(values, "max_position_embeddings"), context_length(values) or 0),
            tied=flag(values, "tie_word_embeddings"),
            rope=self.rope(values, head_dim),
            windows=self.windows(values),
            gelu=activation == "gelu_pytorch_tanh",
        )

    def rope(self, values: Values, head_dim: int) -> Rope:
        return parse_rope(values, head_dim)

    def windows(self, values: Values) -> tuple[int | None, ...]:
        """Each layer's sliding window, or () if none has one."""
        if values.get("layer_types") is None:
            sliding = [self.slides(values, i) for i in range(size(values, "num_hidden_layers"))]
        else:
            sliding = [t == "sliding_attention" for t in layer_types(values, self.layer_types)]
        if not any(sliding):
            return ()
        window = min(size(values, "sliding_window"), INT32.max)
        return tuple(window if slides else None for slides in sliding)

    def slides(self, values: Values, layer: int) -> bool:
        """Whether a layer has a sliding window, in a config without `layer_types`."""
        return values.get("sliding_window") is not None

    def read_layer(self, reader: Reader, config: Any, prefix: str, index: int) -> Layer:
        return read_layer(reader, config, prefix)

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        """Adds the family's own keys to a GGUF file's config. `tensors` have the file's names."""
        return values

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        """Undoes what llama.cpp's converter did. `tensors` have been renamed by `gguf_names`."""
        queries = values["num_attention_heads"] * values["head_dim"]
        keys = values["num_key_value_heads"] * values["head_dim"]
        return split_fused(tensors, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)


def read_layer(reader: Reader, config: Config, prefix: str, inputs: int | None = None) -> Layer:
    """`inputs` is the width that attention reads, if it is not the hidden size."""
    hidden, dim, attention = config.hidden_size, config.head_dim, f"{prefix}self_attn."
    queries, keys = (heads * dim for heads in reader.heads(config.heads, config.kv_heads))
    qkv, sizes = ["q_proj", "k_proj", "v_proj"], (inputs or hidden, queries, keys, keys)

    def norm(name: str | None, size: int = hidden) -> Any:
        return name and reader.scale(prefix + name, size, config.norm_offset)

    mixer = Attention(
        norm=norm("input_layernorm"),
        qkv=reader.matrix(attention, qkv, *sizes, bias=config.qkv_bias),
        query_norm=norm("self_attn.q_norm", dim) if config.qk_norm else None,
        key_norm=norm("self_attn.k_norm", dim) if config.qk_norm else None,
        out=reader.matrix(attention, ["o_proj"], queries, hidden, bias=config.output_bias),
        out_norm=norm(config.attention_out_norm),
    )
    return Layer(mixer, read_mlp(reader, config, prefix))


def read_mlp(reader: Reader, config: Config, prefix: str) -> Mlp | Experts:
    if config.experts is not None:
        return read_experts(reader, config, prefix)
    hidden, wide = config.hidden_size, reader.split(config.intermediate_size)
    mlp, gate_up, bias = f"{prefix}mlp.", ["gate_proj", "up_proj"], config.mlp_bias
    out_norm, offset = config.mlp_out_norm, config.norm_offset
    return Mlp(
        norm=reader.scale(prefix + config.mlp_norm, hidden, offset),
        gate_up=reader.matrix(mlp, gate_up, hidden, wide, wide, bias=bias, gated=True),
        down=reader.matrix(mlp, ["down_proj"], wide, hidden, bias=bias),
        out_norm=reader.scale(prefix + out_norm, hidden, offset) if out_norm else None,
    )
