"""Speculation on quantized weights: with pages, and with heads that share the target's matrices."""

import functools
import shutil
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.toys import outputs

import specjax
from specjax import drafters, models
from specjax._backends import cpu
from specjax._engine.generate import jitted_step
from specjax._state.cost import cost_table
from specjax.fitting._blank import Blank

pytestmark = [pytest.mark.long, pytest.mark.thorough]

FOLDER = Path(__file__).parent / "golden" / "llama"
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [2, 7]]


@functools.cache
def quantized(implementation):
    return models.from_pretrained(FOLDER, quantize="q8_0", implementation=implementation)


@pytest.fixture(scope="module")
def dequantized(tmp_path_factory):
    """The same weights in float32, as `gguf` rounds them."""
    folder, kind = tmp_path_factory.mktemp("model"), gguf.GGMLQuantizationType.Q8_0
    shutil.copy(FOLDER / "config.json", folder)
    tensors = {
        name: gguf.dequantize(gguf.quantize(tensor, kind), kind) if tensor.ndim == 2 else tensor
        for name, tensor in load_file(FOLDER / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    return models.from_pretrained(folder, implementation="xla")


def test_speculation_in_pages_equals_plain_decoding(implementation):
    target = quantized(implementation)
    matrices = [leaf for leaf in jax.tree.leaves(target) if leaf.size > target.config.hidden_size]
    assert {leaf.dtype.name for leaf in matrices} == {"uint8"}
    plain = specjax.generate(target, None, PROMPTS, max_new_tokens=24)
    paged, drafter = target.paged(pages=32, page_size=4), drafters.DraftModel(target, depth=2)
    result = specjax.generate(paged, drafter, PROMPTS, max_new_tokens=24, adaptive=False)
    assert outputs(result) == outputs(plain)
    assert (result.accepted > result.rounds).all()


@pytest.mark.parametrize("kind", [drafters.Eagle3, drafters.DFlash])
def test_a_head_drafts_on_xla_as_on_the_dequantized_model(kind, dequantized, tmp_path):
    tokens = np.arange(dequantized.config.vocab_size, dtype=np.int32)
    blank = Blank(kind, quantized("xla"), (1, 1, 1), 3, tokens, np.random.default_rng(0))
    blank.save(blank.trained, tmp_path)

    def rounds(target):
        head = drafters.from_pretrained(tmp_path, target)
        state = specjax.init(target, head, PROMPTS, max_new_tokens=8, adaptive=False)
        for _ in range(5):
            state, info = jitted_step(target, head, state)
            yield np.asarray(info.tree.tokens).tolist(), outputs(state.result())

    assert list(rounds(quantized("xla"))) == list(rounds(dequantized))


def test_fewer_nodes_are_free_than_with_floats(monkeypatch):
    floats = models.from_pretrained(FOLDER, implementation="ffi")
    for name in ("amx", "avx512", "vnni", "avx2"):
        monkeypatch.setattr(cpu, "instruction_set", lambda name=name: name)
        assert cost_table(None, quantized("ffi"))[12] > cost_table(None, floats)[12]
