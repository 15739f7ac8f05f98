"""The registry of model families, which parses a config and refuses what is not implemented."""

import dataclasses
import warnings

from specjax._checkpoint.config import Config
from specjax._checkpoint.config.fields import Values, unimplemented
from specjax._checkpoint.families import (
    gemma3,
    granite_moe,
    llama,
    ministral3,
    mistral,
    qwen,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from specjax._checkpoint.families.base import Family
from specjax._checkpoint.files import Checkpoint

# By the config's `model_type`. A key other than the family's own is its multimodal form.
FAMILIES: dict[str, Family] = {
    "llama": llama.Llama(),
    "smollm3": smollm3.SmolLM3(),
    "qwen2": qwen.Qwen2(),
    "qwen3": qwen.Qwen3(),
    "qwen3_moe": qwen3_moe.Qwen3Moe(),
    "mistral": mistral.Mistral(),
    "ministral": mistral.Ministral(),
    "ministral3": ministral3.Ministral3(),
    "gemma3_text": gemma3.Gemma3(),
    "qwen3_5_text": qwen3_5.Qwen3_5(),
    "qwen3_5_moe_text": qwen3_5_moe.Qwen3_5Moe(),
    "granitemoe": granite_moe.GraniteMoe(),
    "gemma3": gemma3.Gemma3(),
    "mistral3": mistral.Mistral(),
    "qwen3_5": qwen3_5.Qwen3_5(),
    "qwen3_5_moe": qwen3_5_moe.Qwen3_5Moe(),
}
# The key in `FAMILIES` for each `general.architecture` of a GGUF file. llama.cpp's converter stores
# earlier Mistral models as Llama's, and drops their sliding window.
GGUF_ARCHITECTURES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "mistral3": "ministral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3": "gemma3_text",
    "qwen35": "qwen3_5_text",
    "qwen3moe": "qwen3_moe",
    "qwen35moe": "qwen3_5_moe_text",
    "granitemoe": "granitemoe",
}


def read_config(checkpoint: Checkpoint, max_context: int | None = None) -> Config:
    """Reads config.json, as transformers 4 or 5 saves it, and generation_config.json."""
    saved = checkpoint.config()
    generation = checkpoint.json("generation_config.json") or {}
    if "generation_config.json" in checkpoint.undetermined:
        warnings.warn(
            f"{checkpoint.name} has no generation_config.json in the cache, and the hub cannot be"
            " asked for it: using the EOS ids of config.json, which may be too few",
            stacklevel=4,
        )
    try:
        return parse(saved, generation, max_context)
    except ValueError as error:
        raise ValueError(f"cannot load {checkpoint.name}: {error}") from None


def find_family(saved: Values) -> Family:
    name = saved.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise unimplemented("model_type", name, ", ".join(FAMILIES))
    text = saved.get("text_config")
    if name == "mistral3" and isinstance(text, dict) and text.get("model_type") == "ministral3":
        return FAMILIES["ministral3"]  # one multimodal class serves two families
    return FAMILIES[name]


def parse(saved: Values, generation: Values, max_context: int | None = None) -> Config:
    family = find_family(saved)
    text_only = saved["model_type"] == family.model_type
    expected = family.architecture if text_only else family.multimodal_architecture
    architectures = saved.get("architectures") or [expected]
    # The first Llama checkpoints spell it LLaMAForCausalLM.
    if str(architectures).lower() != str([expected]).lower():
        raise unimplemented("architectures", architectures, expected)
    values = family.defaults | (saved if text_only else _text_config(saved, family))
    config = family.parse(values | {"model_type": family.model_type})
    ids = _parse_eos(values, generation, config.vocab_size)
    context = max_context or config.max_context
    # A window that is longer than the context hides nothing.
    windows = tuple(window and min(window, context) for window in config.windows)
    return dataclasses.replace(config, eos_token_ids=ids, max_context=context, windows=windows)


def _text_config(saved: Values, family: Family) -> Values:
    text = saved.get("text_config")
    if not isinstance(text, dict):
        raise ValueError(f"text_config must be an object, got {text!r}")
    if text.get("model_type", family.model_type) != family.model_type:
        raise unimplemented("text_config.model_type", text["model_type"], family.model_type)
    # What the outer config says of the whole checkpoint comes first.
    keys = "eos_token_id", "tie_word_embeddings", "quantization", "quantization_config"
    outer = {key: saved[key] for key in keys if saved.get(key) is not None}
    return text | ({"tie_word_embeddings": True} if family.multimodal_tied else {}) | outer


def _parse_eos(values: Values, generation: Values, vocab_size: int) -> tuple[int, ...]:
    given = generation.get("eos_token_id")
    if given is None:
        given = values.get("eos_token_id")
    if given is None:
        return ()
    ids = given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id must be an integer or a list of them, got {given!r}")
    # An id outside the vocabulary is never generated, so dropping it changes nothing.
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)
