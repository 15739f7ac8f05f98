"""Where the checkpoints of Llama and its relatives keep a decoder's weights."""

import numpy as np

from specjax._checkpoint import Checkpoint
from specjax._config import Config, read_config
from specjax._layer_reader import read_layer
from specjax._reader import Reader
from specjax.models._decoder import Decoder

# The prefixes of the text model and of its head: alone, and in two layouts beside a vision tower.
_LAYOUTS = {"model.": "", "language_model.model.": "language_model.", "model.language_model.": ""}
_VISION = "vision_tower.", "multi_modal_projector."


def load(reader: Reader) -> Decoder:
    checkpoint, config = reader.checkpoint, read_config(reader.checkpoint)
    stored = checkpoint.tensor_names
    body = next((body for body in _LAYOUTS if f"{body}embed_tokens.weight" in stored), "model.")
    embedding, head = f"{body}embed_tokens", f"{_LAYOUTS[body]}lm_head"
    vocabulary = config.hidden_size, config.vocab_size
    tied = config.tied and not _has_own_head(checkpoint, config, head, embedding)
    decoder = Decoder(
        config,
        reader.matrix("", [embedding], *vocabulary),
        [read_layer(reader, config, f"{body}layers.{i}.") for i in range(config.layers)],
        reader.scale(f"{body}norm", config.hidden_size, config.norm_offset),
        None if tied else reader.matrix("", [head], *vocabulary),
        reader.implementation,
    )
    reader.refuse_unread(_is_harmless)
    return decoder


def _is_harmless(name: str) -> bool:
    """Some checkpoints store the rotary frequencies, a tied head or a vision tower as well."""
    spare = name.endswith(("rotary_emb.inv_freq", "lm_head.weight"))
    return spare or name.removeprefix("model.").startswith(_VISION)


def _has_own_head(checkpoint: Checkpoint, config: Config, head: str, embedding: str) -> bool:
    """transformers leaves a stored head that differs from the embedding untied, config or no."""
    if f"{head}.weight" not in checkpoint.tensor_names:
        return False
    shape = config.vocab_size, config.hidden_size
    both = (checkpoint.tensor(f"{name}.weight", shape).view(np.uint8) for name in (head, embedding))
    return not np.array_equal(*both)
