"""Mistral and Ministral."""

from specjax._checkpoint.families.base import Family


class Mistral(Family):
    model_type, architecture = "mistral", "MistralForCausalLM"
    multimodal_architecture = "Mistral3ForConditionalGeneration"
    defaults = Family.defaults | {
        "vocab_size": 32000,
        "eos_token_id": 2,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }


class Ministral(Mistral):
    model_type, architecture = "ministral", "MinistralForCausalLM"
