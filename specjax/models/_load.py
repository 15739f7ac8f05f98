"""Loads a checkpoint as the family of models that it names."""

import os
from typing import Any

import numpy as np
from jax.sharding import Mesh

from specjax._backends.dispatch import Implementation
from specjax._checkpoint.config import Config
from specjax._checkpoint.config.sampling import read_sampling
from specjax._checkpoint.families import find_family, read_config
from specjax._checkpoint.files import Checkpoint
from specjax._checkpoint.gguf.model import with_gguf_weights
from specjax._checkpoint.quantize import check_recipe
from specjax._checkpoint.reader import Reader
from specjax._sampling.options import Sampling
from specjax._util.checks import INT32, static_int
from specjax.models._decoder import Decoder
from specjax.models._model import Model
from specjax.models._sharded import Sharded

# The prefixes of the text model and of its head: alone, and in two layouts beside a vision tower.
_LAYOUTS = {"model.": "", "language_model.model.": "language_model.", "model.language_model.": ""}


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    dtype: Any = None,
    implementation: Implementation = None,
    mesh: Mesh | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    max_context: int | None = None,
    kv_cache_dtype: str | None = None,
) -> Model:
    """Loads a Llama, SmolLM3, Qwen, Mistral, Gemma 3 or Granite MoE model as a `Target`.

    Args:
        name: a Hugging Face hub id, a folder with `config.json` and safetensors, or a GGUF file:
            its path, or `org/repo:Q4_K_M` on the hub.
        dtype: bfloat16, float16 or float32. By default bfloat16 if the checkpoint is, else float32.
            On a GPU without bfloat16 it is float32 if that fits, else float16. Quantized
            matrices stay quantized, and this is the dtype of the KV cache and of "xla"'s products.
        implementation: for its matmuls and attention. The weights are laid out for it, so it is
            chosen now: by default "ffi" on a CPU, else "xla". Under "pallas", matmuls stay on XLA,
            and kernels run attention and move the KV cache's entries.
        mesh: with axes "data", over which requests are sharded, and "model", for tensor
            parallelism over heads and the MLP's width. Either may be absent.
        quantize: "q8_0" or "q4_0", to round the matrices to llama.cpp's blocks as they load. The
            output matrix has 8 bits under both. The result is another model, with other logits.
        revision: on the hub, a branch, a tag or a commit.
        max_context: how many positions it has, in place of the config's number. RoPE stays as the
            config has it, so the model may answer badly beyond the length it was trained for.
        kv_cache_dtype: "int8" stores each head's keys and values as 8-bit integers with a scale,
            in about half of bfloat16's memory. That too changes the logits. Not under "pallas".
    """
    check_recipe(quantize)
    if kv_cache_dtype not in (None, "int8"):
        raise ValueError(f"kv_cache_dtype must be 'int8' or None, got {kv_cache_dtype!r}")
    if kv_cache_dtype and implementation == "pallas":
        raise ValueError("kv_cache_dtype='int8' needs implementation 'ffi' or 'xla', not 'pallas'")
    if max_context is not None:
        max_context = static_int("max_context", max_context, 1, INT32.max)
    checkpoint = with_gguf_weights(Checkpoint(name, revision))
    reader = Reader(checkpoint, dtype, implementation, mesh, quantize)
    model: Any = _read_decoder(reader, max_context, kv_cache_dtype)
    model.sources = reader.sources(model)
    if mesh is not None:
        return Sharded.of(model, mesh)
    model._measure_cost()
    return model


def recommended_sampling(name: str | os.PathLike[str], *, revision: str | None = None) -> Sampling:
    """The sampling that a checkpoint's generation_config.json asks for, as transformers reads it.

    It is greedy unless the file sets `do_sample`. No weights are read from a safetensors model.

    Args:
        name: as for `from_pretrained`.
        revision: likewise.
    """
    checkpoint = Checkpoint(name, revision)
    sampling = Sampling(**read_sampling(checkpoint))
    if checkpoint.undetermined:
        raise ConnectionError(f"generation_config.json of {name} is neither cached nor in reach")
    return sampling


def _read_decoder(reader: Reader, max_context: int | None, kv_cache_dtype: str | None) -> Decoder:
    checkpoint, config = reader.checkpoint, read_config(reader.checkpoint, max_context)
    family, stored = find_family(checkpoint.config()), checkpoint.tensor_names
    body = next((body for body in _LAYOUTS if f"{body}embed_tokens.weight" in stored), "model.")
    embedding, head = f"{body}embed_tokens", f"{_LAYOUTS[body]}lm_head"
    vocabulary = config.hidden_size, config.vocab_size
    tied = config.tied and not _has_own_head(checkpoint, config, head, embedding)
    decoder = Decoder(
        config,
        reader.matrix("", [embedding], *vocabulary, output=tied),
        [family.read_layer(reader, config, f"{body}layers.{i}.", i) for i in range(config.layers)],
        reader.scale(f"{body}norm", config.hidden_size, config.norm_offset),
        None if tied else reader.matrix("", [head], *vocabulary, output=True),
        reader.implementation,
        cache_dtype=np.dtype(kv_cache_dtype or reader.dtype),
    )
    spare = "rotary_emb.inv_freq", "lm_head.weight"  # a tied head may be stored as well
    reader.refuse_unread(
        lambda name: name.endswith(spare) or name.removeprefix("model.").startswith(family.ignored)
    )
    return decoder


def _has_own_head(checkpoint: Checkpoint, config: Config, head: str, embedding: str) -> bool:
    """transformers leaves a stored head that differs from the embedding untied, config or no."""
    if f"{head}.weight" not in checkpoint.tensor_names:
        return False
    shape = config.vocab_size, config.hidden_size
    own, table = (checkpoint.tensor(f"{name}.weight", shape) for name in (head, embedding))
    return not np.array_equal(own.view(np.uint8), table.view(np.uint8))
