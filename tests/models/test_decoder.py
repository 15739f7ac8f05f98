import dataclasses
import json
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu.hlo import Module
from safetensors.numpy import load_file, save_file
from support.toys import BUSHY, Scripted, outputs

import specjax
from specjax import Block, drafters, models
from specjax._backends import cpu
from specjax._engine.generate import decode_loop, jitted_step
from specjax._round.prefill import prefill
from specjax._targets import chain

GOLDEN = Path(__file__).parent / "golden"


@jax.jit
def score(model, tokens):
    batch, length = tokens.shape
    block = chain(tokens, jnp.zeros(batch, jnp.int32), jnp.full(batch, length, jnp.int32))
    return model.forward(model.init_cache(batch, length), block)[0].logits


@pytest.mark.parametrize("name", sorted(path.name for path in GOLDEN.iterdir()))
def test_logits_match_transformers(name, implementation):
    expected = np.load(GOLDEN / name / "expected.npz")
    model = models.from_pretrained(GOLDEN / name, dtype="float32", implementation=implementation)
    logits = score(model, expected["tokens"].astype(np.int32))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


def test_taps_are_the_hidden_states_of_transformers():
    expected = np.load(GOLDEN / "gemma3" / "expected.npz")
    model, taps = models.from_pretrained(GOLDEN / "gemma3"), (3, 0, 2, 0)

    def tapped(model, taps):
        block = chain(expected["tokens"], jnp.zeros(2, jnp.int32), jnp.array([40, 25]))
        block = dataclasses.replace(block, taps=taps, scored=jnp.zeros((2, 1), jnp.int32))
        return model.forward(model.init_cache(2, 40), block)[0].features

    states = expected["hidden_states"][:, :, taps]
    states[1, 25:] = 0
    np.testing.assert_allclose(jax.jit(tapped, static_argnums=1)(model, taps), states, atol=1e-4)
    with pytest.raises(ValueError, match=r"taps must be from 0 to the model's 3 layers, got \(4,"):
        jax.eval_shape(lambda model: tapped(model, (4,)), model)


def test_a_bfloat16_checkpoint_runs_in_bfloat16(implementation):
    expected = np.load(GOLDEN / "qwen3_bias_bf16" / "expected.npz")
    model = models.from_pretrained(GOLDEN / "qwen3_bias_bf16", implementation=implementation)
    error = abs(score(model, expected["tokens"].astype(np.int32)) - expected["logits"])
    assert model.dtype == jnp.bfloat16
    assert 0 < error.mean() < 0.02 * expected["logits"].std()


@pytest.mark.parametrize(("dtype", "same"), [("float32", True), ("bfloat16", False)])
def test_amx_changes_the_cost_of_bfloat16_alone(monkeypatch, dtype, same):
    model = models.from_pretrained(GOLDEN / "qwen3", dtype=dtype, implementation="ffi")
    monkeypatch.setattr(cpu, "instruction_set", lambda: "avx512")
    without = model.cost
    monkeypatch.setattr(cpu, "instruction_set", lambda: "amx")
    assert (model.cost == without) == same


@jax.jit
def advance(model, cache, block, path, count):
    output, cache = model.forward(cache, block)
    return output.logits, model.commit(cache, block, path, count)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_are_bit_identical_whatever_the_shape_of_the_pass(dtype):
    model = models.from_pretrained(GOLDEN / "qwen3", dtype=dtype, implementation="ffi")
    text = np.random.default_rng(0).integers(0, model.vocab_size, 48, np.int32)

    def logits_along(parents, path, batch):
        """The last row takes the text along `path` of each tree; the other nodes hold junk."""
        cache, logits = model.init_cache(batch, 100), []
        for start in range(0, len(text), len(path)):
            tokens = np.random.default_rng(start).integers(
                0, model.vocab_size, (batch, len(parents))
            )
            tokens[-1, path] = text[start : start + len(path)]
            starts = [*range(batch - 1), start]
            block = Block.from_tree(tokens, [parents] * batch, starts)
            every, cache = advance(
                model, cache, block, np.array([path] * batch), np.full(batch, len(path))
            )
            logits.append(np.asarray(every)[-1, path])
        return np.concatenate(logits)

    for name in dict.fromkeys([cpu.instruction_set(), "portable"]):
        with cpu.forced(name):
            one_by_one = logits_along([-1], [0], 1)
            np.testing.assert_array_equal(
                logits_along(range(-1, 47), list(range(48)), 1), one_by_one
            )
            np.testing.assert_array_equal(logits_along(BUSHY, [0, 2, 5, 7], 3), one_by_one)


@pytest.mark.thorough
def test_speculation_gives_plain_decodings_tokens(implementation):
    model = models.from_pretrained(GOLDEN / "llama_biases", implementation=implementation)
    prompts, options = [[3, 1, 4, 1, 5], [9]], {"max_new_tokens": 24, "eos_token_ids": ()}
    plain = outputs(specjax.generate(model, None, prompts, **options))
    text = np.array([prompts[0] + plain[0]], np.int32)
    assert score(model, text)[0, 4:-1].argmax(-1).tolist() == plain[0]
    texts = [prompt + new for prompt, new in zip(prompts, plain, strict=True)]
    drafter = Scripted.knowing(texts, 0.2, vocab_size=model.vocab_size, parents=BUSHY)
    with jax.enable_x64(True):
        result = specjax.generate(model, drafter, prompts, **options, adaptive=False)
    assert outputs(result) == plain
    assert (result.accepted > 10).all()


@pytest.mark.long
@pytest.mark.parametrize(
    ("implementation", "drafter", "name", "paged"),
    [
        ("ffi", "model", "llama_tied_bf16", False),
        ("ffi", "recycle", "llama_tied_bf16", False),
        ("ffi", "lookup", "gemma3_vision_bf16", True),
        pytest.param("xla", "lookup", "gemma3_vision_bf16", True, marks=pytest.mark.long),
    ],
)
def test_step_updates_the_cache_in_place(implementation, drafter, name, paged):
    # Spare layers make the cache far larger than anything else that a round holds.
    model = models.from_pretrained(GOLDEN / name, implementation=implementation)
    model = model.paged(pages=32) if paged else model
    drafter = {
        "model": drafters.DraftModel(model, width=2, depth=2),
        "recycle": drafters.Recycle(8),
        "lookup": drafters.Lookup(2),
    }[drafter]
    options = {"max_new_tokens": 4, "capacity": model.max_context}
    state = jax.eval_shape(lambda: specjax.init(model, drafter, [[1]], **options))
    kv = state.cache[0].kv
    wide = jax.ShapeDtypeStruct((1, 64, *kv.shape[2:4], 2048, kv.shape[5]), kv.dtype)
    state = jax.tree.map(lambda leaf: wide if leaf.ndim == 6 else leaf, state)
    size = wide.size * wide.dtype.itemsize
    programs = [jitted_step.lower(model, drafter, state)]
    if isinstance(drafter, drafters.Recycle):
        programs.append(decode_loop.lower(model, drafter, state, 1))
    if isinstance(drafter, drafters.Recycle) or (implementation == "xla" and paged):
        programs.append(prefill.lower(model, drafter, state, None, 1))
    # On xla, reading text in chunks through a page table holds a whole chunk's scores.
    margin = 3 if implementation == "xla" and paged else 4
    for program in programs:
        memory = program.compile().memory_analysis()
        assert memory.alias_size_in_bytes >= size > margin * memory.temp_size_in_bytes


@pytest.mark.parametrize("name", ["llama_tied_bf16", "mistral"])
def test_on_xla_a_step_copies_no_layers_keys_or_values(name):
    model, drafter = models.from_pretrained(GOLDEN / name, implementation="xla"), drafters.Lookup(2)
    options = {"max_new_tokens": 4, "capacity": model.max_context}
    state = jax.eval_shape(lambda: specjax.init(model, drafter, [[1]], **options))
    keys = state.cache[0].kv[0]
    long = jax.ShapeDtypeStruct((*keys.shape[:4], 4099, keys.shape[5]), keys.dtype)
    state = jax.tree.map(lambda leaf: long if leaf.ndim == 6 else leaf, state)
    text = jitted_step.lower(model, drafter, state).compile().as_text()
    assert not Module(text).copies(long)


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(GOLDEN / "llama", tmp_path / "model"))


def test_a_tensor_that_the_config_does_not_explain_is_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.layers.0.gate.weight": np.ones(2)}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.layers\.0\.gate\.weight"):
        models.from_pretrained(folder)


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(folder):
    config = json.loads((folder / "config.json").read_text())
    assert not config["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    expected = np.load(folder / "expected.npz")
    logits = score(models.from_pretrained(folder), expected["tokens"].astype(np.int32))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


def test_a_text_model_is_found_in_either_layout_beside_a_vision_tower(tmp_path):
    folder = Path(shutil.copytree(GOLDEN / "mistral_vision", tmp_path / "model"))
    tensors = load_file(folder / "model.safetensors")
    moved = {
        "model." + name.replace("language_model.model.", "language_model."): tensor
        for name, tensor in tensors.items()
    }
    moved["lm_head.weight"] = moved.pop("model.language_model.lm_head.weight")
    save_file(moved, folder / "model.safetensors")
    both = map(models.from_pretrained, (folder, GOLDEN / "mistral_vision"))
    chex.assert_trees_all_equal(*map(jax.tree.leaves, both))


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match="dtype must be bfloat16, float16 or float32"):
        models.from_pretrained(GOLDEN / "llama", dtype=jnp.int8)
