"""Llama 1 to 3, and models saved as Llama, such as SmolLM2."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, size, unimplemented
from specjax._checkpoint.families.base import Family


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"
    layer_types = ("full_attention",)
    defaults = Family.defaults | {
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
    }

    def parse(self, values: Values) -> Config:
        config = super().parse(values)
        if config.windows:
            raise unimplemented("sliding_window", config.windows[0], "full attention for Llama")
        bias, mlp_bias = flag(values, "attention_bias"), flag(values, "mlp_bias")
        return dataclasses.replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)

    def slides(self, values: Values, layer: int) -> bool:
        # Llama's layers have no window, but transformers' cache obeys one.
        context = size(values, "max_position_embeddings")
        return size(values, "sliding_window", default=context) < context
