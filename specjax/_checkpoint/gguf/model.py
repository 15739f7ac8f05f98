"""A GGUF file's config and weights, as the safetensors checkpoint that it was converted from."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax._checkpoint.config.fields import Values
from specjax._checkpoint.families import FAMILIES, GGUF_ARCHITECTURES
from specjax._checkpoint.files import Checkpoint
from specjax._checkpoint.gguf.metadata import Metadata, rope_scaling
from specjax._checkpoint.gguf.tensor import BLOCK_TYPES, FLOAT_TYPES, GgufTensor
from specjax._nn.formats.blocks import QuantizedRows

_OUTER_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+?)(\.weight|\.bias)?")
_SIZES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
}
# Keys that do not change a text model's logits.
_HARMLESS = (
    "vocab_size",
    "pooling_type",
    "expert_used_count",
    "rope.dimension_sections",  # they differ only for the positions of an image
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
)
_SAMPLED_ROWS = 16


def with_gguf_weights(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` itself, unless it is a GGUF file."""
    if checkpoint.gguf is None:
        return checkpoint
    try:
        return _GgufModel(checkpoint)
    except ValueError as error:
        raise ValueError(f"cannot load {checkpoint.name}: {error}") from None


class _GgufModel(Checkpoint):
    """Translating needs the families, and so JAX, which a `Checkpoint` must do without."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        vars(self).update(vars(checkpoint))
        assert self.gguf is not None
        architecture, tensors = self.gguf.architecture, dict(self.gguf.tensors)
        if architecture not in GGUF_ARCHITECTURES:
            raise ValueError(
                f"the architecture {architecture!r:.60} is not implemented"
                f" (specjax has {', '.join(GGUF_ARCHITECTURES)})"
            )
        if self.gguf.metadata("prism.hadamard.").get("version", object, None) is not None:
            raise ValueError("weights under a Hadamard transform are not implemented")
        _check_types(tensors)
        metadata = self.gguf.metadata(f"{architecture}.")
        family = FAMILIES[GGUF_ARCHITECTURES[architecture]]
        if (experts := metadata.get("expert_count", int, 0)) and not family.has_experts:
            raise ValueError(
                f"a mixture of {experts} experts is not implemented for {architecture}"
            )
        config = {"model_type": family.model_type} | _config(metadata, tensors)
        self._config = family.gguf_config(config, metadata, tensors)
        metadata.refuse_unread(_HARMLESS)
        renamed = {_rename(name, family.gguf_names): each for name, each in tensors.items()}
        self._tensors = family.gguf_tensors(renamed, self._config)

    def json(self, filename: str) -> dict[str, Any] | None:
        return self._config if filename == "config.json" else super().json(filename)

    @property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self._tensors)

    @property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._tensors.values())

    def stored(self, name: str, shape: Sequence[int]) -> Any:
        if (tensor := self._tensors.get(name)) is None:
            raise ValueError(f"{self.name} has no tensor for {name!r}")
        if tensor.shape != tuple(shape):
            raise ValueError(
                f"tensor {tensor.name!r} in {self.name} has shape {tensor.shape},"
                f" but the metadata implies {tuple(shape)}"
            )
        if tensor.type in FLOAT_TYPES:
            return tensor.rows
        if len(shape) != 2:
            return tensor.floats()
        return QuantizedRows(tensor.type, (shape[0], shape[1]), tensor.rows)


def _check_types(tensors: dict[str, GgufTensor]) -> None:
    for tensor in tensors.values():
        if tensor.type not in (known := FLOAT_TYPES + BLOCK_TYPES):
            raise ValueError(
                f"the type {tensor.type}, of tensor {tensor.name!r:.80}, is not implemented"
                f" (specjax has {', '.join(known)})"
            )


def _config(metadata: Metadata, tensors: dict[str, GgufTensor]) -> Values:
    """The keys that all families have."""
    embedding = tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise ValueError("it has no matrix token_embd.weight")
    # Nothing is allocated or looped over for a size that the tensors cannot have.
    largest = max(len(tensors), *(size for each in tensors.values() for size in each.shape))
    config: Values = {name: metadata.size(key, largest) for name, key in _SIZES.items()}
    heads = config["num_attention_heads"]
    dim = metadata.size("attention.key_length", largest // heads, config["hidden_size"] // heads)
    if (value_dim := metadata.get("attention.value_length", int, dim)) != dim:
        raise ValueError(f"values of {value_dim} channels beside keys of {dim} are not implemented")
    return config | {
        "intermediate_size": metadata.get("feed_forward_length", int, None),  # experts may lack it
        "dtype": _dtype(tensors),
        "vocab_size": embedding.shape[0],
        "num_key_value_heads": metadata.size("attention.head_count_kv", heads, heads),
        "head_dim": dim,
        "max_position_embeddings": metadata.size("context_length", 2**31 - 1),
        "rms_norm_eps": metadata.get("attention.layer_norm_rms_epsilon", float),
        "is_causal": metadata.get("attention.causal", bool, True),
        "rope_theta": metadata.get("rope.freq_base", float, 10000.0),
        "rope_scaling": rope_scaling(metadata),
        "partial_rotary_factor": metadata.size("rope.dimension_count", dim, dim) / dim,
        "sliding_window": None,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _dtype(tensors: dict[str, GgufTensor]) -> str:
    """float32 for a file of F32, and for one of F16 that was not converted from bfloat16."""
    matrices = [t for name, t in tensors.items() if len(t.shape) == 2 and "conv" not in name]
    if any(tensor.type not in ("F32", "F16") for tensor in matrices):
        return "bfloat16"
    if all(tensor.type == "F32" for tensor in matrices):
        return "float32"
    # Weights that were trained in float16 use its last bits in nearly every number.
    samples = (tensor.rows[:_SAMPLED_ROWS].astype(np.float32) for tensor in matrices)
    return "float32" if any((s.view(np.uint32) & 0xFFFF).any() for s in samples) else "bfloat16"


def _rename(name: str, in_layer: dict[str, str]) -> str:
    """A name that is not known stays, so that the tensor is refused as unread."""
    if (match := _IN_LAYER.fullmatch(name)) and match[2] in in_layer:
        return f"model.layers.{match[1]}.{in_layer[match[2]]}{match[3] or ''}"
    return _OUTER_NAMES.get(name, name)
