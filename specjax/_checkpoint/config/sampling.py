"""The sampling settings in generation_config.json, read as transformers reads them."""

from typing import Any

from specjax._checkpoint.files import Checkpoint

# What transformers assumes for an absent key. The first four apply only if `do_sample` is set.
_SAMPLED = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_ALWAYS = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# Keys that would change the tokens, with the value under which they do not.
_NOT_IMPLEMENTED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


def read_sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    """Arguments for `Sampling`. A checkpoint that states none is greedy."""
    saved = checkpoint.json("generation_config.json") or {}
    values = {key: value for key, value in saved.items() if value is not None}
    where = f"in generation_config.json of {checkpoint.name}"
    for key, neutral in _NOT_IMPLEMENTED.items():
        if values.get(key, neutral) != neutral:
            raise ValueError(f"{key}={values[key]!r:.40} {where} is not implemented")
    defaults = (_SAMPLED if values.get("do_sample") else {}) | _ALWAYS
    settings = {key: values.get(key, default) for key, default in defaults.items()}
    for key, value in settings.items():
        if type(value) not in ((int,) if key == "top_k" else (int, float)):
            kind = "an integer" if key == "top_k" else "a number"
            raise ValueError(f"{key} {where} must be {kind}, got {value!r:.40}")
    # vLLM's way to keep every token is a top_k of -1.
    return {k: max(v, 0) if k == "top_k" else float(v) for k, v in settings.items()}
