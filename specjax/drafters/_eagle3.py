"""EAGLE-3 (Li et al., arXiv 2503.01840), with a flat config or as speculators saves it."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from specjax._checkpoint.config import fields
from specjax._checkpoint.families.base import read_layer
from specjax._util.records import record, static
from specjax.drafters._head import Stack
from specjax.drafters._source import Source, parse_layer_ids
from specjax.drafters._stepwise import Stepwise

_TAPS = "eagle_aux_hidden_state_layer_ids"
NORM_OUTPUT_MEANINGS = "specforge", "vllm"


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
    if not nested and not source.has(f"{source.locate('layers.1')}.input_layernorm.weight"):
        values = _with_one_layer(values)
    config = source.config(values, family)
    hidden = config.hidden_size
    tap_size = fields.size(saved, "target_hidden_size", default=hidden)
    source.check_sizes(hidden_size=tap_size, vocab_size=config.vocab_size)
    taps = source.taps(_parse_stated_taps(saved), lambda layers: (2, layers // 2, layers - 3))

    prefix = f"{source.locate('midlayer')}."
    if not source.has(f"{prefix}hidden_norm.weight"):
        prefix = f"{source.locate('layers.0')}."
    first = read_layer(reader, config, prefix, inputs=2 * hidden)
    # The token and the state are normed apart, so the first layer has no norm over both.
    unnormed = dataclasses.replace(first, mixer=dataclasses.replace(first.mixer, norm=None))
    later = (source.locate(f"layers.{i}") for i in range(1, config.layers))
    others = (read_layer(reader, config, f"{name}.") for name in later)

    def norm(name: str, size: int) -> jax.Array:
        return reader.scale(source.locate(name), size)

    columns = fields.size(saved, "draft_vocab_size", default=config.vocab_size)
    state_norm, output_norm = _assign_last_norm(norm("norm", hidden), source)
    stack = Stack(
        embedding=source.matrix("embed_tokens", config, config.vocab_size, source.target.embedding),
        layers=(unnormed, *others),
        state_norm=state_norm,
        output_norm=output_norm,
        output=source.matrix("lm_head", config, columns, source.target.output),
        token_ids=source.token_ids(columns, config.vocab_size),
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
        tap_norms=tuple(norm(f"fc_norm.{i}", tap_size) for i in normed_taps),
        taps_norm=norm("input_norm", joined) if norms_joined else None,
        fuse=reader.matrix("", [source.locate("fc")], joined, hidden),
        token_norm=first.mixer.norm,
        hidden_norm=reader.scale(f"{prefix}hidden_norm", hidden),
        norm_before_residual=fields.flag(saved, "norm_before_residual"),
    )


def _with_one_layer(values: dict[str, Any]) -> dict[str, Any]:
    """A flat config may keep its target's number of layers, which its trainer never reads."""
    types = values.get("layer_types")
    return values | {
        "num_hidden_layers": 1,
        "layer_types": types[:1] if isinstance(types, list) else types,
    }


def _assign_last_norm(norm: jax.Array, source: Source) -> tuple[jax.Array | None, jax.Array | None]:
    """A `Stack`'s `state_norm` and `output_norm`."""
    if source.saved.get("norm_output") is None:
        return None, norm
    is_set = fields.flag(source.saved, "norm_output")
    if (source.given_norm_output or _norm_output_meaning(source)) == "specforge":
        return None, norm if is_set else None
    return (norm, None) if is_set else (None, norm)


def _norm_output_meaning(source: Source) -> str:
    """Only SpecForge has the other meaning, and it saves one class and one name for the layer."""
    saved = source.saved
    like_specforge = saved.get("architectures") in (None, ["LlamaForCausalLMEagle3"])
    if "transformer_layer_config" in saved or not like_specforge:
        return "vllm"
    if not source.has("midlayer.hidden_norm.weight"):
        return "vllm"
    warnings.warn(
        f"norm_output in the config of {source.reader.checkpoint.name} has two meanings, and"
        " nothing tells which one it was trained with. It is read as SpecForge does: whether the"
        " logits get the last norm. To vLLM and SGLang it is whether the next draft step does. The"
        " wrong one costs acceptance: choose with norm_output='specforge' or 'vllm' in"
        " drafters.from_pretrained.",
        stacklevel=6,
    )
    return "specforge"


def _parse_stated_taps(saved: dict[str, Any]) -> tuple[int, ...] | None:
    """speculators counts the embedding as 0; SpecForge, in `eagle_config`, the first layer."""
    eagle = fields.section(saved, "eagle_config")
    if eagle.get("use_aux_hidden_state") is False:
        raise fields.unimplemented("use_aux_hidden_state", False, "True")
    return parse_layer_ids(saved, _TAPS, 0) or parse_layer_ids(eagle, _TAPS, 1)
