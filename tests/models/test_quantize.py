"""`quantize=`, and checkpoints of FP8 or NVFP4."""

from pathlib import Path

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import saved
from support.tiny_text import write_model
from support.weights import assert_same_weights

from specjax import models
from specjax._checkpoint.quantize import quantize_rows

DOWN = "model.layers.0.mlp.down_proj"
FP8 = ml_dtypes.float8_e4m3fn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, width=64)
    return folder


def rounded(tensor, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.dequantize(gguf.quantize(tensor, kind), kind) if tensor.ndim == 2 else tensor


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("recipe", ["q8_0", "q4_0"])
def test_the_output_matrix_keeps_8_bits(folder, recipe, tied, implementation, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    if tied:
        del tensors["lm_head.weight"]
    output = "model.embed_tokens.weight" if tied else "lm_head.weight"
    expected = {
        k: rounded(v, "Q8_0" if k == output else recipe.upper()) for k, v in tensors.items()
    }
    given, expected = (
        saved(tmp_path / name, folder, each, tie_word_embeddings=tied)
        for name, each in {"given": tensors, "expected": expected}.items()
    )
    model = models.from_pretrained(given, quantize=recipe, implementation=implementation)
    assert_same_weights(model, models.from_pretrained(expected, implementation="xla"))
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert held < 0.3 * (given / "model.safetensors").stat().st_size


def test_a_matrix_that_is_no_whole_number_of_blocks_wide_stays_as_it_is():
    folder = Path(__file__).parent / "golden/qwen2"
    assert_same_weights(*(models.from_pretrained(folder, quantize=q) for q in ("q4_0", None)))


def test_with_weights_quantizes_again(folder, implementation, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    new = {name: tensor[::-1] * 2 for name, tensor in tensors.items() if "k_proj" in name}
    model, expected = (
        models.from_pretrained(each, quantize="q4_0", implementation=implementation)
        for each in (folder, saved(tmp_path / "new", folder, tensors | new))
    )
    updated = models.with_weights(model, new)
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    assert_same_weights(updated, expected)


def test_weights_are_what_the_blocks_hold(folder, implementation):
    model = models.from_pretrained(folder, quantize="q8_0", implementation=implementation)
    found, kind = models.weights(model), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim == 2:
            tensor = gguf.dequantize(gguf.quantize(tensor.astype(np.float32), kind), kind)
        np.testing.assert_array_equal(found[name], tensor)
    assert_same_weights(models.with_weights(model, found), model)


@pytest.mark.parametrize("recipe", ["q4_k_m", 4, ["q8_0"]])
def test_another_recipe_is_refused(folder, recipe):
    with pytest.raises(ValueError, match="quantize must be 'q8_0', 'q4_0' or None"):
        models.from_pretrained(folder, quantize=recipe)


@pytest.mark.parametrize(("kind", "peer"), [("Q4_K", "Q4_1"), ("Q5_K", "Q5_1"), ("Q6_K", "Q5_0")])
def test_k_quants_round_about_as_well_as_a_type_with_exact_scales(kind, peer):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.02, (300, 512)) * rng.uniform(0.2, 1, (300, 16)).repeat(32, 1)
    weights[0], weights[1], weights[2] = 0, abs(weights[1]), -abs(weights[2])
    weights = weights.astype(np.float32)
    found = gguf.dequantize(quantize_rows(weights, kind).blocks[:], gguf.GGMLQuantizationType[kind])
    error, peers = ((each - weights).std() for each in (found, rounded(weights, peer)))
    assert error < (0.5 if kind == "Q6_K" else 1.05) * peers  # Q6_K has a bit more than its peer
    assert not found[0].any() and abs(found - weights).max() < 0.006


def fp8(rng, scale_name, shape, block):
    codes = rng.normal(0, 50, (64, 64)).astype(FP8)
    scales = rng.uniform(0.5, 2, shape).astype(np.float32)
    grid = scales.reshape(-(-64 // block[0]), -1)
    weights = codes.astype(np.float32) * np.kron(grid, np.ones(block, np.float32))[:64, :64]
    return {"weight": codes, scale_name: scales, "input_scale": np.ones(1, np.float32)}, weights


def nvfp4(rng, codes_name, overall_name, overall):
    codes = rng.integers(16, size=(64, 64), dtype=np.uint8)
    scales = rng.uniform(0.5, 8, (64, 4)).astype(FP8)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    stored = {codes_name: codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    stored[overall_name] = np.array(overall, np.float32)
    return stored, (values * scales.astype(np.float32).repeat(16, 1) / 4).astype(np.float32)


def compressed(kind):
    return {"quant_method": "compressed-tensors", "format": kind}


SCALED = {
    "blocks that overhang": (
        {"quant_method": "fp8", "weight_block_size": [24, 48]},
        lambda rng: fp8(rng, "weight_scale_inv", (3, 2), (24, 48)),
    ),
    "a scale for each row": (
        compressed("float-quantized"),
        lambda rng: fp8(rng, "weight_scale", (64, 1), (1, 64)),
    ),
    "one scale": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda rng: fp8(rng, "weight_scale", (), (64, 64)),
    ),
    "ModelOpt's NVFP4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda rng: nvfp4(rng, "weight", "weight_scale_2", 0.25),
    ),
    "compressed-tensors' NVFP4": (
        compressed("nvfp4-pack-quantized"),
        lambda rng: nvfp4(rng, "weight_packed", "weight_global_scale", [4]),
    ),
}


def with_down(folder, to, stored, settings):
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{DOWN}.weight"]
    tensors |= {f"{DOWN}.{name}": tensor for name, tensor in stored.items()}
    return saved(to, folder, tensors, quantization_config=settings)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("case", SCALED)
def test_scaled_weights_are_dequantized(folder, case, quantize, tmp_path):
    settings, make = SCALED[case]
    stored, weights = make(np.random.default_rng(0))
    scaled = with_down(folder, tmp_path / "scaled", stored, settings)
    plain = with_down(folder, tmp_path / "plain", {"weight": weights}, None)
    assert_same_weights(*(models.from_pretrained(f, quantize=quantize) for f in (scaled, plain)))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"weight_scale": np.ones((3, 5), np.float32)}, None, r"\(3, 5\), which does not tile"),
        ({"weight_scale": None}, None, "is stored as F8_E4M3"),
        ({"weight_zero_point": np.ones(1, np.float32)}, None, "account for: .*weight_zero_point"),
        ({}, {"quant_method": "awq"}, r"quantization_config.*awq.* is not implemented"),
        ({}, compressed("pack-quantized"), r"compressed-tensors.* is not implemented"),
    ],
)
def test_other_quantizations_are_refused(folder, change, settings, message, tmp_path):
    stored = fp8(np.random.default_rng(0), "weight_scale", (), (64, 64))[0] | change
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(with_down(folder, tmp_path / "a", stored, settings))
