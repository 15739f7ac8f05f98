"""Tells a head's format from its checkpoint, and loads it."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from specjax._capabilities import TargetCapabilities
from specjax._checkpoint.config import fields
from specjax._checkpoint.gguf.model import with_gguf_weights
from specjax._checkpoint.reader import Reader
from specjax._checkpoint.torch_file import HeadCheckpoint
from specjax._protocols import Target
from specjax.drafters._dflash import DFlash, read_dflash
from specjax.drafters._eagle3 import NORM_OUTPUT_MEANINGS, Eagle3, read_eagle3
from specjax.drafters._growth import parse_tree_shape
from specjax.drafters._mtp import Mtp, read_mtp
from specjax.drafters._source import SharedEmbeddings, Source, parse_taps

AnyHead = Eagle3 | Mtp | DFlash

# Stored beside some heads for their training, or derived from the config.
_UNUSED = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")


def from_pretrained(
    name: str | os.PathLike[str],
    target: Target,
    *,
    width: int | None = None,
    depth: int | None = None,
    nodes: int | None = None,
    taps: Sequence[int] | None = None,
    revision: str | None = None,
    norm_output: Literal["specforge", "vllm"] | None = None,
) -> AnyHead:
    """Loads an EAGLE-3, MTP or DFlash head, in the target's dtype and for its implementation.

    Args:
        name: a Hugging Face hub id, or a folder with `config.json` and either safetensors or
            `pytorch_model.bin`. For an MTP head that is the target's own, or its GGUF file.
        target: the model to draft for. A head that was made for other sizes is refused.
        width: how many nodes are expanded at each depth, and how many children each is offered.
        depth: the most drafts on one path. Both have a default for each kind of head.
        nodes: the tree's size, the root included. By default `1 + width * depth`.
        taps: the hidden states to read, numbered as in `Block`. By default the checkpoint's.
        revision: on the hub, a branch, a tag or a commit.
        norm_output: whose meaning of that key an EAGLE-3 config has. By default the checkpoint's
            layout decides, with a warning if it fits both.
    """
    # Check the arguments first, so that a bad one costs no download.
    parse_tree_shape(1 if width is None else width, 1 if depth is None else depth, nodes)
    taps = None if taps is None else parse_taps(taps)
    if norm_output is not None and norm_output not in NORM_OUTPUT_MEANINGS:
        raise ValueError(f"norm_output must be 'specforge', 'vllm' or None, got {norm_output!r}")
    shared = SharedEmbeddings.of(target)
    checkpoint = with_gguf_weights(HeadCheckpoint(name, revision))
    saved = checkpoint.config()
    reader = Reader(
        checkpoint, shared.dtype, shared.implementation, TargetCapabilities(target).mesh
    )
    reader.shards = 1  # a head is small, so every device of a mesh holds all of it
    try:
        head = read_head(Source(reader, saved, shared, taps, norm_output))
    except ValueError as error:
        raise ValueError(f"cannot load the head {checkpoint.name}: {error}") from None
    if isinstance(head, Mtp):
        reader.refuse_unread(lambda tensor: not tensor.startswith("mtp."))
    else:
        reader.refuse_unread(lambda tensor: tensor.endswith(_UNUSED))
    return head.with_tree(width=width, depth=depth, nodes=nodes)


def read_head(source: Source) -> AnyHead:
    saved = source.saved
    if (read := _detect_format(saved)) is None:
        raise ValueError(
            f"its config (model_type={saved.get('model_type')!r}, architectures="
            f"{saved.get('architectures')}) is that of no EAGLE-3, DFlash or Qwen3.5 MTP head;"
            " a whole model drafts as DraftModel(models.from_pretrained(name))"
        )
    if source.given_norm_output is not None and read is not read_eagle3:
        raise ValueError("norm_output= is for EAGLE-3 heads, and this is none")
    return read(source)


def is_head(name: str) -> bool:
    """Whether a checkpoint holds a head and no model."""
    checkpoint = HeadCheckpoint(name)
    read = _detect_format(checkpoint.json("config.json") or {})
    if read is read_mtp:
        return all(tensor.startswith("mtp.") for tensor in checkpoint.tensor_names)
    return read is not None


def _detect_format(saved: dict[str, Any]) -> Callable[[Source], AnyHead] | None:
    """By the config alone, so that a wrong name costs no download of weights."""
    if (kind := saved.get("speculators_model_type")) is not None:
        if kind not in ("eagle3", "dflash"):
            raise fields.unimplemented("speculators_model_type", kind, "'eagle3', 'dflash'")
        return read_eagle3 if kind == "eagle3" else read_dflash
    architectures = str(saved.get("architectures"))
    if "dflash_config" in saved or "DFlashDraftModel" in architectures:
        return read_dflash
    if "draft_vocab_size" in saved or "Eagle3" in architectures:
        return read_eagle3
    return read_mtp if str(saved.get("model_type")).startswith("qwen3_5") else None
