"""These tests have a process of their own, for the sake of the settings below."""

import os

import jax
import numpy as np
import pytest
from support import tool_cases
from support.tiny_text import write_byte_level_tokenizer, write_model

from specjax import drafters, models
from specjax.fitting._blank import Blank

# The page on meshes asks for these devices, which JAX allows later only if nothing changes.
jax.config.update("jax_num_cpu_devices", 4)
# So that a hub id with no stand-in fails, and downloads nothing.
os.environ["HF_HUB_OFFLINE"] = "1"

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen3-8B",
)
WITH_TOOLS = "HuggingFaceTB/SmolLM3-3B"
HEAD = "AngelSlim/Qwen3-8B_eagle3"


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """By hub id, the folder of a tiny checkpoint. All models are one, so pages share programs."""
    model, head = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("head")
    write_model(model, vocabulary=10_000, context=512)
    write_byte_level_tokenizer(model)
    target, random = models.from_pretrained(model), np.random.default_rng(0)
    blank = Blank(drafters.Eagle3, target, (1, 1, 1), 3, np.arange(64), random)
    blank.save(blank.trained, head)
    with_tools = tool_cases.write_tokenizer(tmp_path_factory.mktemp("tools"), "hermes")
    write_model(with_tools, vocabulary=10_000, context=512)
    return {**dict.fromkeys(MODELS, model), WITH_TOOLS: with_tools, HEAD: head}


@pytest.fixture
def offline(stand_ins, tmp_path, monkeypatch):
    """A working folder in which each hub id is the relative path of its stand-in."""
    for name, folder in stand_ins.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
