"""Builds a decoder from a checkpoint's tensors, one matrix at a time."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._checkpoint import Checkpoint
from specjax.models._config import Config, read_config
from specjax.models._decoder import Decoder, Layer
from specjax.ops._dispatch import Implementation, check_implementation, ffi_available
from specjax.ops._linear import Weights
from specjax.ops._packing import Packer


def from_pretrained(
    name: str | os.PathLike[str], *, dtype: Any = None, implementation: Implementation = None
) -> Decoder:
    """Loads a Llama, Qwen2 or Qwen3 model as a `Target`.

    Args:
        name: a Hugging Face hub id, or a folder with `config.json` and safetensors.
        dtype: bfloat16 or float32. By default bfloat16 if the checkpoint is, else float32.
        implementation: for its matmuls and attention. The weights are laid out for it, so it is
            chosen now: by default "ffi" if JAX's default backend is the CPU, else "xla".
    """
    check_implementation(implementation)
    if implementation is None:
        implementation = "ffi" if jax.default_backend() == "cpu" and ffi_available() else "xla"
    checkpoint = Checkpoint(name)
    config = read_config(checkpoint)
    if dtype is None:
        dtype = jnp.bfloat16 if config.dtype == "bfloat16" else jnp.float32
    if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16 or float32, got {dtype!r}")

    reader = _Reader(checkpoint, Packer(jnp.dtype(dtype), packed=implementation == "ffi"))
    vocabulary = config.hidden_size, config.vocab_size
    tied = config.tied and not _has_own_head(checkpoint, config)
    decoder = Decoder(
        config,
        reader.matrix("model.", ["embed_tokens"], *vocabulary),
        [_read_layer(reader, config, f"model.layers.{i}.") for i in range(config.layers)],
        reader.scale("model.norm", config.hidden_size),
        None if tied else reader.matrix("", ["lm_head"], *vocabulary),
        implementation,
    )
    reader.refuse_unread()
    return decoder


def _has_own_head(checkpoint: Checkpoint, config: Config) -> bool:
    """transformers leaves a stored head that differs from the embedding untied, config or no."""
    names, shape = (
        ("lm_head.weight", "model.embed_tokens.weight"),
        (config.vocab_size, config.hidden_size),
    )
    if names[0] not in checkpoint.tensor_names:
        return False
    head, embedding = (checkpoint.tensor(name, shape).view(np.uint8) for name in names)
    return not np.array_equal(head, embedding)


class _Reader:
    def __init__(self, checkpoint: Checkpoint, packer: Packer) -> None:
        self._checkpoint = checkpoint
        self._packer = packer
        self._unread = set(checkpoint.tensor_names)

    def scale(self, name: str, size: int) -> jax.Array:
        return self._packer.vector(self._tensor(f"{name}.weight", size))

    def matrix(
        self,
        prefix: str,
        names: list[str],
        inputs: int,
        *sizes: int,
        bias: bool = False,
        gated: bool = False,
    ) -> Weights:
        """One matrix from several that share their input."""

        def joined(kind: str, *rest: int) -> np.ndarray:
            parts = [
                self._tensor(f"{prefix}{name}.{kind}", size, *rest)
                for name, size in zip(names, sizes, strict=True)
            ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return self._packer(joined("weight", inputs), joined("bias") if bias else None, gated=gated)

    def refuse_unread(self) -> None:
        """A tensor that nothing reads is a part of the model that would be left out in silence."""
        # Some checkpoints store the rotary frequencies, or a tied head, as well.
        left = {name for name in self._unread if not name.endswith("rotary_emb.inv_freq")}
        if unread := sorted(left - {"lm_head.weight"}):
            raise ValueError(
                f"{self._checkpoint.name} has tensors that its config does not account for: "
                f"{', '.join(unread[:3])}{', ...' if unread[3:] else ''}"
            )

    def _tensor(self, name: str, *shape: int) -> np.ndarray:
        self._unread.discard(name)
        return self._checkpoint.tensor(name, shape)


def _read_layer(reader: _Reader, config: Config, prefix: str) -> Layer:
    hidden, wide, dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.heads * dim, config.kv_heads * dim
    attention, mlp = f"{prefix}self_attn.", f"{prefix}mlp."
    qkv, gate_up = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]
    return Layer(
        attention_norm=reader.scale(f"{prefix}input_layernorm", hidden),
        qkv=reader.matrix(attention, qkv, hidden, queries, keys, keys, bias=config.qkv_bias),
        query_norm=reader.scale(f"{attention}q_norm", dim) if config.qk_norm else None,
        key_norm=reader.scale(f"{attention}k_norm", dim) if config.qk_norm else None,
        attention_out=reader.matrix(
            attention, ["o_proj"], queries, hidden, bias=config.output_bias
        ),
        mlp_norm=reader.scale(f"{prefix}post_attention_layernorm", hidden),
        gate_up=reader.matrix(mlp, gate_up, hidden, wide, wide, bias=config.mlp_bias, gated=True),
        down=reader.matrix(mlp, ["down_proj"], wide, hidden, bias=config.mlp_bias),
    )
