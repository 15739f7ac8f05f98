"""Granite 3 MoE: Llama with a mixture of experts, and with four constant multipliers."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, number, unimplemented
from specjax._checkpoint.families import experts
from specjax._checkpoint.families.llama import Llama
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors

_WIDTH, _MODULE, _ROUTER = "intermediate_size", "block_sparse_moe", "router.layer"
# Each with its key in a GGUF file.
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class GraniteMoe(Llama):
    model_type, architecture = "granitemoe", "GraniteMoeForCausalLM"
    has_experts = True
    defaults = Llama.defaults | dict.fromkeys(_MULTIPLIERS, 1.0)
    defaults |= {"num_local_experts": 8, "num_experts_per_tok": 2}
    gguf_names = Llama.gguf_names | experts.gguf_expert_names(_MODULE, _ROUTER)

    def parse(self, values: Values) -> Config:
        if flag(values, "attention_bias"):  # `residual_scale` would not reach it
            raise unimplemented("attention_bias", True, "False for granitemoe")
        sizes = experts.parse_experts(values, _WIDTH, normalize=True)
        stacks = "input_linear.weight", "output_linear.weight"
        return dataclasses.replace(
            super().parse(values | experts.WITHOUT_EXPERTS),
            experts=dataclasses.replace(sizes, module=_MODULE, router=_ROUTER, stacks=stacks),
            intermediate_size=sizes.top_k * sizes.width,  # for a dense draft head
            embedding_scale=number(values, "embedding_multiplier"),
            score_scale=number(values, "attention_multiplier"),
            residual_scale=number(values, "residual_multiplier"),
            logit_scale=1 / number(values, "logits_scaling"),
        )

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        own = {name: metadata.get(key, float) for name, key in _MULTIPLIERS.items()}
        own |= experts.gguf_expert_counts(metadata)
        return super().gguf_config(values | own, metadata, tensors)

    def gguf_tensors(self, tensors: GgufTensors, values: Values) -> GgufTensors:
        return super().gguf_tensors(experts.unstack_experts(tensors, values, _WIDTH), values)
