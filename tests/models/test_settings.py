"""What a checkpoint says about its context and its sampling."""

import json

import pytest
from support.tiny_text import CONTEXT, write_model

from specjax import models
from specjax._checkpoint.families import parse

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 256),
        ({"rope_parameters": LINEAR}, 256),
        ({"rope_scaling": LINEAR | {"original_max_position_embeddings": 16}}, 64),
        ({"rope_scaling": LINEAR | {"original_max_position_embeddings": 32}}, 128),
        ({"rope_scaling": LINEAR | {"factor": 0.5}}, 64),
        ({"rope_scaling": LLAMA3}, 64),
        ({"rope_scaling": LINEAR, "model_type": "gemma3_text"}, 64),
    ],
)
def test_scaled_rope_lengthens_a_context_that_is_not_stated_as_scaled(values, expected):
    config = parse({"model_type": "llama", "max_position_embeddings": 64} | values, {})
    assert config.max_context == expected


def test_a_sliding_window_stays_whole_in_a_longer_context():
    saved = {"model_type": "mistral", "max_position_embeddings": 64, "sliding_window": 100}
    assert parse(saved | {"rope_scaling": LINEAR}, {}).windows[0] == 100
    assert parse(saved, {}, max_context=200).windows[0] == 100


def test_the_context_can_be_chosen(tmp_path):
    write_model(tmp_path)
    chosen = (None, 7, 2 * CONTEXT)
    contexts = [models.from_pretrained(tmp_path, max_context=n).max_context for n in chosen]
    assert contexts == [CONTEXT, 7, 2 * CONTEXT]
    with pytest.raises(ValueError, match="max_context"):
        models.from_pretrained(tmp_path, max_context=0)


def recommended(folder, **saved):
    (folder / "generation_config.json").write_text(json.dumps(saved))
    sampling = models.recommended_sampling(folder)
    return sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({}, (0, 0, 1, 1)),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, (0, 0, 1, 1.1)),
        ({"do_sample": True, "top_p": 0.9, "min_p": None}, (1, 50, 0.9, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": -1}, (0.6, 0, 1, 1)),
    ],
)
def test_sampling_settings_mean_what_they_do_in_transformers(tmp_path, saved, expected):
    assert recommended(tmp_path, **saved) == expected


@pytest.mark.parametrize("saved", [{"num_beams": 4}, {"do_sample": True, "top_p": "high"}])
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, saved):
    with pytest.raises(ValueError, match=[*saved][-1]):
        recommended(tmp_path, **saved)
