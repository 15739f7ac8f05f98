"""Where the checkpoints of Llama and its relatives keep a decoder's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specjax._checkpoint.config import Config, read_config
from specjax._checkpoint.files import Checkpoint
from specjax._checkpoint.layers import read_layer
from specjax._checkpoint.reader import Reader
from specjax._nn.layer import Layer
from specjax.models._decoder import Decoder

# The prefixes of the text model and of its head: alone, and in two layouts beside a vision tower.
_LAYOUTS = {"model.": "", "language_model.model.": "language_model.", "model.language_model.": ""}
_VISION = "vision_tower.", "multi_modal_projector."


def load(reader: Reader) -> Decoder:
    return read_decoder(reader, Decoder, _read_layers, _VISION)


def read_decoder(
    reader: Reader,
    kind: type[Decoder],
    read_layers: Callable[[Reader, Config, list[str]], list[Any]],
    others: tuple[str, ...],
) -> Decoder:
    """`others` are the prefixes of what is stored beside the text model, such as a vision tower."""
    checkpoint, config = reader.checkpoint, read_config(reader.checkpoint)
    stored = checkpoint.tensor_names
    body = next((body for body in _LAYOUTS if f"{body}embed_tokens.weight" in stored), "model.")
    embedding, head = f"{body}embed_tokens", f"{_LAYOUTS[body]}lm_head"
    vocabulary = config.hidden_size, config.vocab_size
    tied = config.tied and not _has_own_head(checkpoint, config, head, embedding)
    decoder = kind(
        config,
        reader.matrix("", [embedding], *vocabulary),
        read_layers(reader, config, [f"{body}layers.{i}." for i in range(config.layers)]),
        reader.scale(f"{body}norm", config.hidden_size, config.norm_offset),
        None if tied else reader.matrix("", [head], *vocabulary),
        reader.implementation,
    )
    spare = "rotary_emb.inv_freq", "lm_head.weight"  # a tied head may be stored as well
    reader.refuse_unread(
        lambda name: name.endswith(spare) or name.removeprefix("model.").startswith(others)
    )
    return decoder


def _read_layers(reader: Reader, config: Config, prefixes: list[str]) -> list[Layer]:
    return [read_layer(reader, config, prefix) for prefix in prefixes]


def _has_own_head(checkpoint: Checkpoint, config: Config, head: str, embedding: str) -> bool:
    """transformers leaves a stored head that differs from the embedding untied, config or no."""
    if f"{head}.weight" not in checkpoint.tensor_names:
        return False
    shape = config.vocab_size, config.hidden_size
    own, table = (checkpoint.tensor(f"{name}.weight", shape) for name in (head, embedding))
    return not np.array_equal(own.view(np.uint8), table.view(np.uint8))
