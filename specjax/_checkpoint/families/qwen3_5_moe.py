"""Qwen3.5-MoE: Qwen3.5, with a mixture of experts and a shared expert in every layer."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, size, unimplemented
from specjax._checkpoint.families import experts
from specjax._checkpoint.families.qwen3_5 import Qwen3_5
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors

_WIDTH, _SHARED_WIDTH = "moe_intermediate_size", "shared_expert_intermediate_size"
# Qwen3-MoE's keys, which transformers does not read here. It always computes what these values say.
_FIXED = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}


class Qwen3_5Moe(Qwen3_5):
    model_type, architecture = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"
    multimodal_architecture = "Qwen3_5MoeForConditionalGeneration"
    has_experts = True
    defaults = Qwen3_5.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        _WIDTH: 512,
        _SHARED_WIDTH: 512,
    }
    gguf_names = Qwen3_5.gguf_names | experts.gguf_expert_names()

    def parse(self, values: Values) -> Config:
        for key, implemented in _FIXED.items():
            if values.get(key) not in (None, implemented):
                raise unimplemented(key, values[key], repr(implemented))
        sizes = experts.parse_experts(values, _WIDTH, normalize=True)
        shared = size(values, _SHARED_WIDTH)
        # No layer is dense. A head that is fitted to the model gets the width that a token uses.
        dense = experts.WITHOUT_EXPERTS | {"intermediate_size": sizes.top_k * sizes.width + shared}
        config = super().parse(values | dense)
        return dataclasses.replace(config, experts=dataclasses.replace(sizes, shared_width=shared))

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        own = experts.gguf_expert_counts(metadata) | {
            _WIDTH: metadata.get("expert_feed_forward_length", int),
            _SHARED_WIDTH: metadata.get("expert_shared_feed_forward_length", int),
        }
        return super().gguf_config(values | own, metadata, tensors)

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        return super().gguf_tensors(experts.unstack_experts(tensors, values, _WIDTH), values)
