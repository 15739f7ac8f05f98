"""Ministral 3: Llama with YaRN, whose queries grow past the context that it first had."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, number, size
from specjax._checkpoint.config.rope import rope_parameters
from specjax._checkpoint.families.llama import Llama
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors
from specjax._nn.rope import Rope
from specjax._util.checks import INT32

_BETA = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


class Ministral3(Llama):
    model_type, architecture = "ministral3", "Ministral3ForCausalLM"
    multimodal_architecture = "Mistral3ForConditionalGeneration"
    defaults = Llama.defaults | {
        "vocab_size": 131072,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
    }

    def parse(self, values: Values) -> Config:
        if values.get("rope_parameters") is None:
            values = values | {"rope_parameters": _DEFAULT_ROPE}
        return super().parse(values)

    def rope(self, values: Values, head_dim: int) -> Rope:
        rope, parameters = super().rope(values, head_dim), rope_parameters(values)
        if not parameters.get(_BETA):
            return rope
        period = min(size(parameters, "original_max_position_embeddings"), INT32.max)
        beta = number(parameters, _BETA)
        return dataclasses.replace(rope, temperature_scale=beta, temperature_period=period)

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        """Mistral Small 3's files name this architecture too, with neither YaRN nor this key."""
        beta = metadata.get("attention.temperature_scale", float, 0.0)
        rope = (values["rope_scaling"] or {}) | {_BETA: beta}
        own = {"rope_scaling": None, "rope_parameters": rope}
        return super().gguf_config(values | own, metadata, tensors)
