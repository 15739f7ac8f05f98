"""Loads a checkpoint as the family of models that it names."""

import os
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from specjax._backends.dispatch import Implementation
from specjax._checkpoint.config.families import MODEL_TYPES
from specjax._checkpoint.files import Checkpoint
from specjax._checkpoint.reader import Reader
from specjax.models import _llama, _qwen3_5
from specjax.models._model import Model
from specjax.models._sharded import Sharded

# By the config's `model_type`. Each gives an `nnx.Module` that is a `Target`.
_FAMILIES: dict[str, Callable[[Reader], Any]] = {
    **dict.fromkeys(MODEL_TYPES, _llama.load),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _qwen3_5.load),
}


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    dtype: Any = None,
    implementation: Implementation = None,
    mesh: Mesh | None = None,
) -> Model:
    """Loads a Llama, Qwen2, Qwen3, Qwen3.5, Mistral or Gemma 3 model as a `Target`.

    Args:
        name: a Hugging Face hub id, or a folder with `config.json` and safetensors.
        dtype: bfloat16, float16 or float32. By default bfloat16 if the checkpoint is, else float32.
            On a GPU without bfloat16 it is float32 if that fits, else float16.
        implementation: for its matmuls and attention. The weights are laid out for it, so it is
            chosen now: by default "ffi" on a CPU, else "xla". Under "pallas", they stay on XLA
            and a kernel moves the cache's rows.
        mesh: with axes "data", over which requests are sharded, and "model", for heads and the
            MLP's width. Either may be absent.
    """
    reader = Reader(Checkpoint(name), dtype, implementation, mesh)
    model = _FAMILIES[_model_type(reader.checkpoint)](reader)
    model.sources = reader.sources(model)
    return model if mesh is None else Sharded.of(model, mesh)


def _model_type(checkpoint: Checkpoint) -> str:
    name = checkpoint.config().get("model_type")
    if not isinstance(name, str) or name not in _FAMILIES:
        experts = "_moe" in str(name) or name in ("mixtral", "qwen3_next")
        what = "a mixture-of-experts model, which is " if experts else ""
        raise ValueError(
            f"cannot load {checkpoint.name}: model_type={name!r} is {what}not implemented "
            f"(specjax has {', '.join(_FAMILIES)})"
        )
    return name
