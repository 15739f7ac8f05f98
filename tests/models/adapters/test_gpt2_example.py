"""examples/gpt2_linen.py, on a tiny random checkpoint."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.tiny_text import VOCABULARY, write_byte_level_tokenizer
from support.wrapped_models import TEXT, assert_computes

pytestmark = pytest.mark.thorough

WIDTH, HEADS = 8, 2


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[3] / "examples/gpt2_linen.py"
    spec = importlib.util.spec_from_file_location("gpt2_linen", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (128, WIDTH)}
    matrices = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (inputs, outputs) in matrices.items():
        shapes[f"h.0.{name}.weight"] = inputs * WIDTH, outputs * WIDTH
        shapes[f"h.0.{name}.bias"] = outputs * WIDTH
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        shapes[f"{name}.weight"] = shapes[f"{name}.bias"] = WIDTH
    tensors = {name: rng.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    sizes = {"n_positions": 128, "n_embd": WIDTH, "n_layer": 1, "n_head": HEADS}
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCABULARY, **sizes}))
    write_byte_level_tokenizer(folder)
    return folder


def gpt2_in_numpy(w, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    x, heads = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)], []
    parts = np.split(dense(norm(x, "h.0.ln_1"), "attn.c_attn"), 3 * HEADS, 1)
    for q, k, v in (parts[head::HEADS] for head in range(HEADS)):
        weights = np.tril(np.exp(q @ k.T / np.sqrt(WIDTH / HEADS)))
        heads.append(weights @ v / weights.sum(1, keepdims=True))
    x = x + dense(np.hstack(heads), "attn.c_proj")
    h = dense(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x = x + dense(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), "mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def test_it_reads_the_checkpoint_as_gpt2(example, folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    expected = [gpt2_in_numpy(tensors, tokens) for tokens in TEXT]
    assert_computes(example.wrap(*example.load(folder)), expected)


@pytest.mark.long
def test_it_gives_plain_decodings_text_in_fewer_passes(example, folder, capsys):
    example.main(folder, ["Hello"])
    out = capsys.readouterr().out
    assert out.startswith("check_target passed")
    greedy = re.search(r"Temperature 0.0: the same 96 tokens in (\d+) passes .* took (\d+)", out)
    assert int(greedy[1]) < int(greedy[2]) == 95
