"""Llama 1 to 3, and models saved as Llama, such as SmolLM2."""

import dataclasses

import numpy as np

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, size, unimplemented
from specjax._checkpoint.families.base import Family
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors
from specjax._nn.rope import Rope

_DIVISORS = "rope_freqs.weight"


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
            implemented = f"full attention for {self.model_type}"
            raise unimplemented("sliding_window", config.windows[0], implemented)
        bias, mlp_bias = flag(values, "attention_bias"), flag(values, "mlp_bias")
        return dataclasses.replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)

    def slides(self, values: Values, layer: int) -> bool:
        # Llama's layers have no window, but transformers' cache obeys one.
        context = size(values, "max_position_embeddings")
        return size(values, "sliding_window", default=context) < context

    def rope(self, values: Values, head_dim: int) -> Rope:
        rope = super().rope(values, head_dim)
        inv_freq = np.array(rope.inv_freq, np.float32) / values.get(_DIVISORS, np.float32(1))
        return dataclasses.replace(rope, inv_freq=tuple(inv_freq.tolist()))

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        """Llama 3's RoPE scaling is stored as a tensor, of a divisor for each frequency."""
        if (stored := tensors.get(_DIVISORS)) is None:
            return values
        if stored.shape != (values["head_dim"] // 2,) or not (stored.floats() > 0).all():
            raise ValueError(f"{_DIVISORS} must hold {values['head_dim'] // 2} positive numbers")
        return values | {_DIVISORS: stored.floats()}

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        """llama.cpp rotates neighbouring channels, so the converter interleaves a head's halves."""
        tensors = super().gguf_tensors(tensors, values)
        tensors.pop(_DIVISORS, None)
        half = values["head_dim"] // 2
        for part, key in (".q_proj.", "num_attention_heads"), (".k_proj.", "num_key_value_heads"):
            order = np.arange(values[key] * half * 2).reshape(-1, half, 2).swapaxes(1, 2).ravel()
            tensors |= {name: each.reorder(order) for name, each in tensors.items() if part in name}
        return tensors
