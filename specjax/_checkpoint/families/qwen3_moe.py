"""Qwen3-MoE: Qwen3, with a mixture of experts in some layers or all."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, size, unimplemented
from specjax._checkpoint.families import experts
from specjax._checkpoint.families.qwen import Qwen3
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors
from specjax._checkpoint.reader import Reader
from specjax._nn.layer import Layer

_WIDTH = "moe_intermediate_size"


class Qwen3Moe(Qwen3):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"
    has_experts = True
    defaults = Qwen3.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
        _WIDTH: 768,
    }
    gguf_names = Qwen3.gguf_names | experts.gguf_expert_names()

    def parse(self, values: Values) -> Config:
        # In this family a window is for every layer or none.
        windows = {"layer_types": None, "max_window_layers": 0}
        config = super().parse(values | windows | experts.WITHOUT_EXPERTS)
        step, listed = size(values, "decoder_sparse_step"), values.get("mlp_only_layers") or []
        if not isinstance(listed, list) or not all(type(layer) is int for layer in listed):
            raise ValueError(f"mlp_only_layers must be a list of integers, got {listed!r}")
        dense = tuple(i for i in range(config.layers) if i in listed or (i + 1) % step)
        sizes = experts.parse_experts(values, _WIDTH, normalize=flag(values, "norm_topk_prob"))
        return dataclasses.replace(config, experts=dataclasses.replace(sizes, dense_layers=dense))

    def read_layer(self, reader: Reader, config: Config, prefix: str, index: int) -> Layer:
        if config.experts and index in config.experts.dense_layers:
            config = dataclasses.replace(config, experts=None)
        return super().read_layer(reader, config, prefix, index)

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        """The file does not state `norm_topk_prob`, and llama.cpp assumes it."""
        if shared := metadata.get("expert_shared_feed_forward_length", int, 0):
            raise unimplemented("expert_shared_feed_forward_length", shared, "0 for qwen3moe")
        own = {_WIDTH: metadata.get("expert_feed_forward_length", int), "norm_topk_prob": True}
        return values | own | experts.gguf_expert_counts(metadata)

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        return super().gguf_tensors(experts.unstack_experts(tensors, values, _WIDTH), values)
