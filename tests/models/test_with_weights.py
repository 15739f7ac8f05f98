import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax import models
from specjax._nn.formats.compressed import decompress

GOLDEN = Path(__file__).parent / "golden"
UP = "model.layers.0.mlp.up_proj.weight"
UNUSED = re.compile(r"vision_tower|multi_modal_projector|^mtp\.")


def tensors_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def saved(folder, like, tensors, **changes):
    folder.mkdir()
    config = json.loads((like / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    if (like / "generation_config.json").exists():
        shutil.copy(like / "generation_config.json", folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def values_of(leaf):
    """A compressed matrix ends in unused bytes, which may hold anything."""
    return decompress(np.asarray(leaf)) if leaf.dtype == np.uint8 else leaf


def assert_same(model, expected):
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    for leaf, other in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(leaf) == jax.typeof(other) and leaf.committed == other.committed
        np.testing.assert_array_equal(values_of(leaf), values_of(other))


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_it_equals_loading_a_checkpoint_with_those_tensors(folder, implementation, tmp_path):
    rng, old = np.random.default_rng(0), tensors_of(folder)
    model = models.from_pretrained(folder, implementation=implementation)
    for i, share in enumerate((0.3, 0.6, 1)):
        new = {
            name: rng.standard_normal(tensor.shape, np.float32)
            for name, tensor in sorted(old.items())
            if rng.random() < share
        }
        given = {k: jax.device_put(v) if rng.random() < 0.5 else v.copy() for k, v in new.items()}
        updated = models.with_weights(model, given)
        for array in given.values():
            if isinstance(array, np.ndarray):
                array[...] = 0  # A trainer may reuse its buffers.
        expected = saved(tmp_path / str(i), folder, old | new)
        assert_same(updated, models.from_pretrained(expected, implementation=implementation))
    assert_same(model, models.from_pretrained(folder, implementation=implementation))


def test_new_weights_compile_nothing_even_if_they_do_not_compress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("specjax._backends.cpu.instruction_set", lambda: "avx512")
    rng, folder = np.random.default_rng(0), GOLDEN / "llama"
    old = tensors_of(folder)
    down = "model.layers.0.mlp.down_proj.weight"  # its 64 inputs are a whole group
    varied = rng.standard_normal((32, 64)) * 4.0 ** -rng.integers(0, 30, (32, 64))
    new = {down: (8 * varied).astype(np.float32)}

    def generate(model):
        result = specjax.generate(model, None, [[1, 2]], max_new_tokens=9, eos_token_ids=())
        return result.tokens.tolist()

    model = models.from_pretrained(folder, dtype="bfloat16")
    before = generate(model)
    with jax.log_compiles():
        updated = models.with_weights(model, new)
        after = generate(updated)
        assert generate(models.with_weights(updated, {down: old[down]})) == before != after
        reloaded = saved(tmp_path / "new", folder, old | new)
        assert generate(models.from_pretrained(reloaded, dtype="bfloat16")) == after
    assert "Compiling" not in caplog.text
    headers = [np.asarray(each.layers[0].mlp.down.matrix).flat[0] for each in (model, updated)]
    assert headers == [1, 0]


@pytest.mark.parametrize(
    "name",
    ["llama_biases", "gemma3_vision_bf16", "qwen3_moe", "granitemoe", "../golden_hybrid/qwen3_5"],
)
def test_weights_are_the_checkpoints(name, implementation):
    model = models.from_pretrained(GOLDEN / name, implementation=implementation)
    found, stored = models.weights(model), tensors_of(GOLDEN / name)
    assert found.keys() == {name for name in stored if not UNUSED.search(name)}
    for name, tensor in found.items():
        assert tensor.dtype == (model.dtype if tensor.ndim == 2 else np.float32)
        # Adding 1 to a norm rounds it.
        np.testing.assert_allclose(np.float32(tensor), np.float32(stored[name]), 0, 2e-7)
    assert_same(models.with_weights(model, found), model)


def test_weights_of_a_compressed_matrix(monkeypatch):
    monkeypatch.setattr("specjax._backends.cpu.instruction_set", lambda: "avx512")
    model = models.from_pretrained(GOLDEN / "llama", dtype="bfloat16")
    down = "model.layers.0.mlp.down_proj.weight"
    assert model.layers[0].mlp.down.format == "compressed"
    expected = tensors_of(GOLDEN / "llama")[down].astype(jnp.bfloat16)
    np.testing.assert_array_equal(models.weights(model)[down], expected)


def test_device_arrays_stay_on_the_device_and_are_copied(caplog):
    model = models.from_pretrained(GOLDEN / "llama_biases", implementation="xla")
    stored = tensors_of(GOLDEN / "llama_biases")
    new = {name: -tensor for name, tensor in stored.items() if "k_proj" not in name}
    expected = models.with_weights(model, new)
    # These are committed to their device, which the model's are not.
    given = jax.device_put(new, jax.devices()[0])
    program = jax.jit(lambda model: model.embedding.matrix[0])
    program(model)
    with jax.transfer_guard("disallow_explicit"):
        updated = models.with_weights(model, given)
        read = models.weights(updated)
        again = models.with_weights(updated, read)
        with jax.log_compiles():
            program(again)
        with pytest.raises(RuntimeError, match="Disallowed host-to-device"):
            models.with_weights(model, new)
    assert "Compiling" not in caplog.text
    for array in [*given.values(), *read.values()]:
        array.delete()  # as an optimizer that donates them does
    assert_same(updated, expected)


def test_a_tied_head_may_only_repeat_the_embedding():
    model = models.from_pretrained(GOLDEN / "qwen3", implementation="xla")
    table = np.ones((71, 28), np.float32)
    both = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    np.testing.assert_array_equal(models.with_weights(model, both).embedding.matrix, table)
    for wrong in (both | {"lm_head.weight": 2 * table}, {"lm_head.weight": table}):
        with pytest.raises(ValueError, match=r"tied to model\.embed_tokens\.weight"):
            models.with_weights(model, wrong)


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        ({UP[6:]: np.ones((64, 32))}, ValueError, f"nearest name is '{UP}'"),
        ({UP: np.ones((32, 64))}, ValueError, r"\(64, 32\), got \(32, 64\).*\[outputs, inputs\]"),
        ({UP: np.ones((64, 32), np.int8)}, TypeError, "must hold floats"),
        ({UP: [[1.0]]}, TypeError, "NumPy or JAX array, got list"),
        ([UP], TypeError, "must map"),
    ],
)
def test_bad_weights_are_refused(weights, error, words):
    with pytest.raises(error, match=words):
        models.with_weights(models.from_pretrained(GOLDEN / "llama"), weights)


def test_tracers_and_other_models_are_refused():
    model = models.from_pretrained(GOLDEN / "llama")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda up: models.with_weights(model, {UP: up}))(jnp.ones((64, 32)))
    with pytest.raises(TypeError, match="from from_pretrained, got dict"):
        models.with_weights({}, {})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(models.weights)(model)
    with pytest.raises(TypeError, match="from from_pretrained, got dict"):
        models.weights({})
