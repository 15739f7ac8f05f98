"""Gemma 3."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, number, section, size, unimplemented
from specjax._checkpoint.config.rope import parse_rope
from specjax._checkpoint.families.base import Family
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors, subtract_one
from specjax._nn.rope import Rope

_LAYERS_OF_27B = 62


class Gemma3(Family):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    multimodal_architecture = "Gemma3ForConditionalGeneration"
    activation_key = "hidden_activation"
    defaults = Family.defaults | {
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
    gguf_names = Family.gguf_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def parse(self, values: Values) -> Config:
        config, bias = super().parse(values), flag(values, "attention_bias")
        return dataclasses.replace(
            config,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            gelu=config.gelu or values["hidden_activation"] is None,
            norm_offset=1.0,
            embedding_scale=config.hidden_size**0.5,
            score_scale=number(values, "query_pre_attn_scalar") ** -0.5,
            window_rope=self.rope(values, config.head_dim, full=False),
            attention_out_norm="post_attention_layernorm",  # in Llama, the norm of the MLP's input
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        )

    def rope(self, values: Values, head_dim: int, full: bool = True) -> Rope:
        """Full and sliding attention each have a set. In transformers 4 they have separate keys."""
        sets = values.get("rope_parameters") or {}
        if not isinstance(sets, dict) or not all(isinstance(s, dict | None) for s in sets.values()):
            raise unimplemented("rope_parameters", sets, "one set for each type of layer")
        rope = section(sets, "full_attention" if full else "sliding_attention")
        own = {
            "rope_theta": values["rope_theta" if full else "rope_local_base_freq"],
            "rope_scaling": None,
            "rope_parameters": rope | (section(values, "rope_scaling") if full else {}),
        }
        return parse_rope(values | own, head_dim)

    def slides(self, values: Values, layer: int) -> bool:
        return (layer + 1) % size(values, "sliding_window_pattern") != 0

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        """The file lacks the scale of the scores. Like llama.cpp, this tells it by the size."""
        scalar = values["head_dim"]
        if values["num_hidden_layers"] == _LAYERS_OF_27B:
            scalar = values["hidden_size"] // values["num_attention_heads"]
        window = metadata.get("attention.sliding_window", int, 0)
        pattern = metadata.get("attention.sliding_window_pattern", int | list, 6 if window else 1)
        if isinstance(pattern, list):
            kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
            values = values | {"layer_types": kinds}
        return values | {
            "query_pre_attn_scalar": scalar,
            "sliding_window": window,
            "sliding_window_pattern": pattern,
            "rope_local_base_freq": metadata.get("rope.freq_base_swa", float, 1e4),
        }

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        tensors = super().gguf_tensors(tensors, values)
        return subtract_one(tensors, lambda name: name.endswith("norm.weight"))
