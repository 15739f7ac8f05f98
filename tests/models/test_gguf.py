"""GGUF files as models. Those in golden_gguf/ were written by llama.cpp's converter."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import tiny_gguf
from support.quantized import HALVES, random_rows
from support.weights import assert_same_weights

from specjax import drafters, models
from specjax._checkpoint.gguf.tensor import GgufTensor
from specjax._targets import chain

HERE = Path(__file__).parent
CONVERTED = HERE / "golden_gguf"
FIRST_PARTS = sorted(path.name for path in CONVERTED.iterdir() if "00002-of" not in path.name)
MIXTURE = {
    "token_embd": "Q4_1",
    "attn_q": "Q4_K",
    "attn_k": "Q5_0",
    "attn_v": "Q6_K",
    "attn_output": "Q5_1",
    "ffn_gate": "Q5_K",
    "ffn_up": "Q4_0",
    "ffn_down": "Q8_0",
    "output": "Q6_K",
}


@jax.jit
def score(model, tokens):
    batch, length = tokens.shape
    block = chain(tokens, jnp.zeros(batch, jnp.int32), jnp.full(batch, length, jnp.int32))
    return model.forward(model.init_cache(batch, length), block)[0].logits


def load(name, **options):
    return models.from_pretrained(name, **{"dtype": "float32", "implementation": "xla"} | options)


def original(filename, tmp_path):
    """The checkpoint that a file was converted from."""
    name = filename.removesuffix(".gguf").partition("-")[0]
    folder = next(HERE.glob(f"golden*/{name}"))
    if name.startswith("gemma3"):
        # The converter drops these two, and llama.cpp assumes the published models' values.
        folder = shutil.copytree(folder, tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= {"sliding_window_pattern": 6, "query_pre_attn_scalar": 12}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("filename", FIRST_PARTS)
def test_a_converted_file_is_the_checkpoint_that_it_came_from(filename, tmp_path):
    model, expected = load(CONVERTED / filename), load(original(filename, tmp_path))
    assert_same_weights(model, expected, atol=1e-6)
    found, wanted = (dataclasses.asdict(each.config) for each in (model, expected))
    del found["eos_token_ids"], wanted["eos_token_ids"]  # the files have no tokenizer
    # Numbers are stored as float32, and Llama 3's frequencies as divisors.
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for one, other in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert one == (pytest.approx(other, rel=1e-6) if isinstance(other, float) else other)


@pytest.mark.parametrize(
    "filename",
    [pytest.param(f, marks=[] if "sharded" in f else pytest.mark.long) for f in FIRST_PARTS],
)
def test_logits_match_transformers(filename, tmp_path):
    folder = original(filename, tmp_path)
    golden = np.load(folder / "expected.npz")
    tokens = golden["tokens"].astype(np.int32)
    if filename.startswith("gemma3"):  # transformers ran it with the two values that were dropped
        expected = score(load(folder, implementation="ffi"), tokens)
    else:
        expected = golden["logits"]
    logits = score(load(CONVERTED / filename, implementation="ffi"), tokens)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


def test_the_mtp_head_is_read_from_the_models_file():
    names = CONVERTED / "qwen3_5_vision.gguf", HERE / "golden_hybrid/qwen3_5_vision"
    heads = (drafters.from_pretrained(name, load(name)) for name in names)
    for found, wanted in zip(*map(jax.tree.leaves, heads), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6, rtol=0)


def test_the_default_dtype_is_the_narrowest_that_loses_nothing(tmp_path):
    def default(path):
        return models.from_pretrained(path, implementation="xla").dtype

    def written(dtype, through):
        values = np.random.default_rng(0).normal(size=(8, 8)).astype(through).astype(dtype)
        return tiny_gguf.write(tmp_path / "a.gguf", *tiny_gguf.llama(8, 8, lambda *_: values))

    assert default(CONVERTED / "llama_tied_bf16.gguf") == jnp.bfloat16
    assert default(CONVERTED / "llama3_f16.gguf") == jnp.float32
    assert default(written(np.float16, jnp.bfloat16)) == jnp.bfloat16
    assert default(written(np.float32, jnp.bfloat16)) == jnp.float32


def quantized_and_float(folder, types, width=256):
    """A file of these types, and one of F32 with what the gguf package reads in it."""
    rng, floats = np.random.default_rng(0), {}

    def matrix(name, rows):
        if types[name] in HALVES:
            stored, floats[name] = random_rows(rng, types[name], rows, width)
        else:
            stored = rng.normal(0, 0.1, (rows, width)).astype(types[name])
            floats[name] = stored.astype(np.float32)
        return stored

    quantized = tiny_gguf.write(folder / "q.gguf", *tiny_gguf.llama(width, 60, matrix))
    plain = tiny_gguf.llama(width, 60, lambda name, rows: floats[name])
    return quantized, tiny_gguf.write(folder / "f.gguf", *plain)


@pytest.mark.parametrize(
    "floats", [{}, {"attn_k": "float16", "ffn_up": "bfloat16", "ffn_down": "float32"}]
)
def test_any_mixture_of_types(floats, implementation, tmp_path):
    quantized, plain = quantized_and_float(tmp_path, MIXTURE | floats)
    model = load(quantized, implementation=implementation)
    assert_same_weights(model, load(plain))
    if not floats:
        held = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
        assert held < 1.02 * quantized.stat().st_size


@pytest.mark.long
def test_logits_of_a_mixture(implementation, tmp_path):
    quantized, plain = quantized_and_float(tmp_path, MIXTURE)
    tokens = np.arange(4, 28, dtype=np.int32).reshape(2, 12)
    expected = score(load(plain), tokens)
    error = abs(score(load(quantized, implementation=implementation), tokens) - expected)
    # ffi also rounds the activations, to 8 bits.
    assert error.mean() < {"xla": 1e-4, "ffi": 0.1}[implementation] * expected.std()


@pytest.mark.parametrize(("kind", "result"), [("Q4_0", "Q4_0"), ("Q4_K", "Q8_0")])
def test_qwen3_5s_value_heads_move_between_the_inputs_of_a_quantized_matrix(kind, result):
    rows, weights = random_rows(np.random.default_rng(0), kind, 9, 512)
    order = np.array([0, 2, 1, 3])
    moved = GgufTensor("ssm_out", kind, rows.shape, rows.blocks).reorder_inputs(order, 128)
    expected = weights.reshape(9, 4, 128)[:, order].reshape(9, 512)
    assert moved.type == result
    largest = abs(expected).max(1, keepdims=True)
    assert (abs(moved.floats() - expected) <= (kind != result) * largest / 240).all()


def test_with_weights_rounds_to_each_matrixs_own_type(implementation, tmp_path):
    quantized, plain = quantized_and_float(tmp_path, MIXTURE)
    model, rng = load(quantized, implementation=implementation), np.random.default_rng(1)
    names = [f"model.layers.0.{n}_proj.weight" for n in ("self_attn.q", "self_attn.v", "mlp.gate")]
    new = {name: rng.normal(0, 0.01, (256, 256)).astype(np.float32) for name in names}
    updated = models.with_weights(model, new)
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    assert_same_weights(updated, models.with_weights(load(plain), new), atol=0.004)


def test_weights_of_a_mixture_of_types_are_those_of_its_floats(implementation, tmp_path):
    quantized, plain = quantized_and_float(tmp_path, MIXTURE)
    found, expected = (
        models.weights(load(path, implementation=implementation)) for path in (quantized, plain)
    )
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor)


@pytest.fixture(scope="module")
def tiny():
    return tiny_gguf.llama(32, 32, lambda name, rows: np.ones((rows, 32), np.float32))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "the architecture 'mamba' is not implemented"),
        ({"llama.expert_count": 8}, "a mixture of 8 experts is not implemented"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope.* is not implemented"),
        ({"llama.logit_scale": 0.5}, "'llama.logit_scale' = 0.5 is not implemented"),
        ({"llama.attention.causal": False}, "is_causal=False is not implemented"),
        ({"llama.block_count": None}, "it has no llama.block_count"),
        ({"llama.block_count": "one"}, "llama.block_count must be of type int"),
        ({"llama.block_count": 2**30}, "llama.block_count must be from 1 to"),
        ({"llama.block_count": 2}, "has no tensor for 'model.layers.1."),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count must be from 1 to"),
        ({"llama.feed_forward_length": 16}, r"'blk.0.ffn_gate.weight' .* has shape \(32, 32\)"),
    ],
)
def test_metadata_is_refused_by_name(tiny, metadata, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tiny_gguf.write(tmp_path / "a.gguf", tiny[0] | metadata, tiny[1]))


def test_tensors_are_refused_by_name(tiny, tmp_path):
    extra = {"blk.0.attn_sinks.weight": np.ones(2, np.float32)}
    with pytest.raises(ValueError, match=r"does not account for: blk\.0\.attn_sinks\.weight"):
        load(tiny_gguf.write(tmp_path / "a.gguf", tiny[0], tiny[1] | extra))
    rows, _ = random_rows(np.random.default_rng(0), "Q4_0", 32, 32)
    object.__setattr__(rows, "type", "IQ4_NL")  # its blocks are as large
    with pytest.raises(ValueError, match=r"IQ4_NL, of tensor 'output\.weight', is not implemented"):
        load(tiny_gguf.write(tmp_path / "b.gguf", tiny[0], tiny[1] | {"output.weight": rows}))


def test_a_quantized_file_is_not_quantized_again(tmp_path):
    with pytest.raises(ValueError, match="already quantized, to Q4_1: drop quantize="):
        load(quantized_and_float(tmp_path, MIXTURE)[0], quantize="q8_0")
