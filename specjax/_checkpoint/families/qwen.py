"""Qwen2, Qwen2.5 and Qwen3. Most of their configs name a sliding window and never use it."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, size
from specjax._checkpoint.families.base import Family


class Qwen2(Family):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    defaults = Family.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def parse(self, values: Values) -> Config:
        config = super().parse(values)
        if config.windows and not flag(values, "use_sliding_window"):
            raise ValueError(
                "layer_types has 'sliding_attention', but use_sliding_window is not set"
            )
        return dataclasses.replace(config, qkv_bias=True)

    def slides(self, values: Values, layer: int) -> bool:
        if not super().slides(values, layer):
            return False
        first = size(values, "max_window_layers", least=0, default=0)
        return flag(values, "use_sliding_window") and layer >= first


class Qwen3(Qwen2):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}

    def parse(self, values: Values) -> Config:
        config, bias = super().parse(values), flag(values, "attention_bias")
        return dataclasses.replace(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
