"""SmolLM3: Llama, with no RoPE in some layers."""

import dataclasses

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, flag, size
from specjax._checkpoint.families.llama import Llama
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors


class SmolLM3(Llama):
    model_type, architecture = "smollm3", "SmolLM3ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "eos_token_id": 128001,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    }

    def parse(self, values: Values) -> Config:
        config = super().parse(values)
        # Despite its name, the list has a 1 for each layer that does have RoPE.
        has_rope = values.get("no_rope_layers")
        if has_rope is None:
            interval = size(values, "no_rope_layer_interval")
            has_rope = [(i + 1) % interval != 0 for i in range(config.layers)]
        is_list = isinstance(has_rope, list) and all(each in (0, 1) for each in has_rope)
        if not is_list or len(has_rope) < config.layers:
            raise ValueError(
                f"no_rope_layers must have a 0 or a 1 for each of {config.layers} layers"
            )
        without = tuple(i for i in range(config.layers) if not has_rope[i])
        return dataclasses.replace(config, layers_without_rope=without)

    def slides(self, values: Values, layer: int) -> bool:
        return flag(values, "use_sliding_window") and super().slides(values, layer)

    def gguf_config(self, values: Values, metadata: Metadata, tensors: GgufTensors) -> Values:
        """Earlier files list no layers, and llama.cpp assumes the default interval for them."""
        has_rope = metadata.array("attention.rope_pattern", int, None)
        return super().gguf_config(values | {"no_rope_layers": has_rope}, metadata, tensors)
