"""EAGLE-3 (Li et al., arXiv 2503.01840), as SpecForge and as speculators save it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax._checkpoint.config import fields
from specjax._checkpoint.families.base import read_layer
from specjax._util.records import record, static
from specjax.drafters._head import Stack
from specjax.drafters._source import Source, parse_layer_ids
from specjax.drafters._stepwise import Stepwise

_TAPS = "eagle_aux_hidden_state_layer_ids"


@record
class Eagle3(Stepwise):
    """Drafts a tree from three of the target's hidden states. Get one from `from_pretrained`."""

    _: dataclasses.KW_ONLY
    tap_norms: tuple[jax.Array, ...]  # none, or one for each tap
    taps_norm: jax.Array | None  # over all taps together
    norm_before_residual: bool = static()

    def _encode_features(self, features: jax.Array, live: jax.Array) -> jax.Array:
        if self.tap_norms:
            features = self.stack.normed(features, jnp.stack(self.tap_norms))
        return self.stack.layer_config.project(features, self.fuse, live, norm=self.taps_norm)

    def _layer_inputs(self, joined: jax.Array, states: jax.Array, live: jax.Array) -> tuple:
        return joined, joined[..., states.shape[-1] :] if self.norm_before_residual else states


def read_eagle3(source: Source) -> Eagle3:
    reader, saved = source.reader, source.saved
    nested = "transformer_layer_config" in saved
    values = fields.section(saved, "transformer_layer_config") if nested else saved
    family = values.get("model_type", "qwen3") if nested else "llama"
    if family not in ("llama", "qwen3"):
        raise fields.unimplemented("transformer_layer_config.model_type", family, "llama, qwen3")
    config = source.config(values, family)
    hidden = config.hidden_size
    tap_size = fields.size(saved, "target_hidden_size", default=hidden)
    source.check_sizes(hidden_size=tap_size, vocab_size=config.vocab_size)
    taps = source.taps(_parse_stated_taps(saved), lambda layers: (2, layers // 2, layers - 3))

    prefix = "midlayer." if source.has("midlayer.hidden_norm.weight") else "layers.0."
    first = read_layer(reader, config, prefix, inputs=2 * hidden)
    # The token and the state are normed apart, so the first layer has no norm over both.
    unnormed = dataclasses.replace(first, mixer=dataclasses.replace(first.mixer, norm=None))
    others = (read_layer(reader, config, f"layers.{i}.") for i in range(1, config.layers))

    columns = fields.size(saved, "draft_vocab_size", default=config.vocab_size)
    state_norm, output_norm = _assign_last_norm(reader.scale("norm", hidden), saved, nested)
    stack = Stack(
        embedding=source.matrix("embed_tokens", config, config.vocab_size, source.target.embedding),
        layers=(unnormed, *others),
        state_norm=state_norm,
        output_norm=output_norm,
        output=source.matrix("lm_head", config, columns, source.target.output),
        token_ids=_read_token_ids(source, columns, config.vocab_size),
        config=config,
        implementation=reader.implementation,
        cache_dtype=reader.dtype,
    )
    normed_taps = range(len(taps) if fields.flag(saved, "fc_norm") else 0)
    joined, norms_joined = len(taps) * tap_size, fields.flag(saved, "norm_before_fc")
    return Eagle3(
        stack=stack,
        taps=taps,
        tap_size=tap_size,
        width=4,
        depth=5,
        nodes=21,
        tap_norms=tuple(reader.scale(f"fc_norm.{i}", tap_size) for i in normed_taps),
        taps_norm=reader.scale("input_norm", joined) if norms_joined else None,
        fuse=reader.matrix("", ["fc"], joined, hidden),
        token_norm=first.mixer.norm,
        hidden_norm=reader.scale(f"{prefix}hidden_norm", hidden),
        norm_before_residual=fields.flag(saved, "norm_before_residual"),
    )


def _assign_last_norm(
    norm: jax.Array, saved: dict[str, Any], speculators: bool
) -> tuple[jax.Array | None, jax.Array | None]:
    """A `Stack`'s `state_norm` and `output_norm`. The two formats differ on what the key means."""
    if speculators:
        return (norm, None) if fields.flag(saved, "norm_output") else (None, norm)
    return None, norm if fields.flag({"norm_output": True} | saved, "norm_output") else None


def _parse_stated_taps(saved: dict[str, Any]) -> tuple[int, ...] | None:
    """speculators counts the embedding as 0; SpecForge, in `eagle_config`, the first layer."""
    eagle = fields.section(saved, "eagle_config")
    if eagle.get("use_aux_hidden_state") is False:
        raise fields.unimplemented("use_aux_hidden_state", False, "True")
    return parse_layer_ids(saved, _TAPS, 0) or parse_layer_ids(eagle, _TAPS, 1)


def _read_token_ids(source: Source, columns: int, vocab_size: int) -> jax.Array | None:
    if columns == vocab_size and not source.has("d2t"):
        return None
    offsets = source.reader.tensor("d2t", columns)
    if offsets.dtype != np.int64:
        raise ValueError(f"d2t must hold int64 offsets, got {offsets.dtype}")
    ids = np.asarray(ops.direct_map(offsets, vocab_size))
    if len(np.unique(ids)) < columns:
        raise ValueError("d2t must map each draft id to a token of its own, but two share one")
    return jax.device_put(ids)
