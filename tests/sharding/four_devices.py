"""Run by test_mesh.py, or with JAX_NUM_CPU_DEVICES=4."""

import dataclasses
import functools
import json
import operator
import os
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from safetensors.numpy import load_file
from sharding.cases import CAPACITY, FOLDER, GOLDEN, PROMPTS, alone, options
from support import tiny_gguf
from support.quantized import random_rows
from support.scoring import branching_texts
from support.toys import outputs

import specjax
from specjax import Status, drafters, models
from specjax._engine.generate import jitted_step
from specjax._targets import chain

EXPLICIT = jax.make_mesh((2, 2), ("data", "model"))
AUTO = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
ALL = slice(None)
XLA = {"implementation": "xla", "dtype": "float32"}


@pytest.fixture(scope="module")
def expected():
    if path := os.environ.get("OUTPUTS_ALONE"):
        return json.loads(Path(path).read_text())
    return [alone(i) for i in range(len(PROMPTS))]


@jax.jit
def score(model, tokens):
    batch, length = tokens.shape
    block = chain(tokens, jnp.zeros(batch, jnp.int32), jnp.full(batch, length, jnp.int32))
    return model.forward(model.init_cache(batch, length), block)[0].logits


@pytest.mark.parametrize(
    ("name", "sizes", "implementation"),
    [
        ("llama_biases", {"model": 2}, "ffi"),  # its 1 key head is joined by one of zeros
        ("qwen3", {"model": 4}, "xla"),  # each key head on two devices
        ("../golden_hybrid/qwen3_5", {"data": 2, "model": 2}, "ffi"),
        ("qwen3_moe", {"model": 4}, "xla"),  # its 7 experts are joined by one that is never chosen
        ("../golden_hybrid/qwen3_5_moe", {"data": 2, "model": 2}, "ffi"),
    ],
)
def test_logits_match_transformers(name, sizes, implementation):
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes))
    golden = np.load(GOLDEN / name / "expected.npz")
    model = models.from_pretrained(GOLDEN / name, mesh=mesh, implementation=implementation)
    logits = score(model, golden["tokens"].astype(np.int32))
    np.testing.assert_allclose(logits, golden["logits"], atol=1e-4, rtol=0)


def test_an_int8_cache_rounds_as_on_one_device():
    load = functools.partial(models.from_pretrained, GOLDEN / "smollm3", kv_cache_dtype="int8")
    tokens = np.arange(24, dtype=np.int32).reshape(2, -1)
    np.testing.assert_allclose(score(load(mesh=AUTO), tokens), score(load(), tokens), atol=1e-3)


def test_a_device_holds_only_its_share_of_a_layer():
    mesh = jax.make_mesh((2,), ("model",))
    load = functools.partial(models.from_pretrained, GOLDEN / "llama", implementation="xla")
    layers = load().layers[0], load(mesh=mesh).layers[0]
    for name in ("mixer.qkv", "mixer.out", "mlp.gate_up", "mlp.down"):
        whole, split = (operator.attrgetter(name)(layer).matrix for layer in layers)
        assert [part.data.size for part in split.addressable_shards] == [whole.size // 2] * 2


def test_new_weights_go_to_their_shards(implementation):
    folder, rng = GOLDEN / "llama_biases", np.random.default_rng(0)
    model = models.from_pretrained(folder, mesh=EXPLICIT, implementation=implementation)
    tensors = load_file(folder / "model.safetensors")
    updated = models.with_weights(model, {name: -tensor for name, tensor in tensors.items()})
    for leaf, old in zip(jax.tree.leaves(updated), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(leaf, -np.asarray(old))
    for name in rng.permutation(sorted(tensors)).tolist():
        updated = models.with_weights(updated, {name: tensors[name]})
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    for leaf, old in zip(jax.tree.leaves(updated), jax.tree.leaves(model), strict=True):
        assert leaf.sharding == old.sharding
        np.testing.assert_array_equal(leaf, old)


@pytest.mark.parametrize(
    ("name", "mesh", "implementation"),
    [
        ("llama_biases", AUTO, "ffi"),  # padded heads, and biases on one shard
        ("../golden_hybrid/qwen3_5", EXPLICIT, "xla"),  # one tensor in two matrices
    ],
)
def test_weights_come_back_from_their_shards(name, mesh, implementation):
    model = models.from_pretrained(GOLDEN / name, mesh=mesh, implementation=implementation)
    stored = load_file(GOLDEN / name / "model.safetensors")
    stays = "disallow_explicit" if implementation == "xla" else "allow"
    with jax.transfer_guard_host_to_device(stays), jax.transfer_guard_device_to_host(stays):
        found = models.weights(model)
        some = {name: tensor for name, tensor in found.items() if "v_proj" not in name}
        updated = models.with_weights(model, some)
    for name, tensor in found.items():
        np.testing.assert_allclose(tensor, stored[name], atol=2e-7, rtol=0)
    out = next(tensor for name, tensor in found.items() if name.endswith("o_proj.weight"))
    assert out.addressable_data(0).shape == (len(out), out.shape[1] // 2)
    for leaf, old in zip(jax.tree.leaves(updated), jax.tree.leaves(model), strict=True):
        assert leaf.sharding == old.sharding
        np.testing.assert_array_equal(leaf, old)


def test_weights_come_from_a_trainers_own_mesh_without_the_host():
    name, mesh = "model.layers.0.mlp.up_proj.weight", jax.make_mesh((4,), ("fsdp",))
    new = -load_file(FOLDER / "model.safetensors")[name]
    held = jax.device_put(new, jax.NamedSharding(mesh, jax.P(None, "fsdp")))
    for own in None, jax.make_mesh((2,), ("model",)):
        model = models.from_pretrained(FOLDER, mesh=own, **XLA)
        with jax.set_mesh(mesh), jax.transfer_guard_device_to_host("disallow_explicit"):
            found = models.weights(models.with_weights(model, {name: held}))[name]
        np.testing.assert_array_equal(found, new)


def test_a_gradient_on_a_mesh_is_that_on_one_device():
    def gradient(mesh):
        model = models.from_pretrained(GOLDEN / "qwen3_bias_bf16", mesh=mesh, **XLA)
        slope = jax.jit(jax.grad(lambda model: score(model, np.array([[1, 2, 3]])).var()))
        return jax.device_get(models.weights(slope(model), gradient=True))

    mesh = jax.make_mesh((2,), ("model",))  # its 1 key head is on both devices
    chex.assert_trees_all_close(gradient(mesh), gradient(None), atol=1e-5, rtol=1e-3)


def test_a_loop_of_ones_own_compiles_once_and_gathers_nothing(expected, caplog):
    target, drafter = models.from_pretrained(FOLDER, mesh=EXPLICIT), drafters.Recycle(6)
    state = specjax.init(target, drafter, PROMPTS, **options(ALL), capacity=CAPACITY)
    assert {part.data.shape for part in state.text.addressable_shards} == {(2, CAPACITY)}
    step = jax.jit(specjax.step, donate_argnums=2)
    program = step.lower(target, drafter, state).compile()
    state, _ = step(target, drafter, state)
    target = models.with_weights(target, load_file(FOLDER / "model.safetensors"))
    with jax.log_compiles():
        while (state.status == Status.RUNNING).any():
            state, _ = step(target, drafter, state)
    assert "Compiling jit(step)" not in caplog.text
    assert outputs(state.result()) == expected

    text = program.as_text()
    collectives = re.findall(r" ((?:all|collective|reduce-scatter)[\w-]*)\(", text)
    assert "specjax_attention" in text and set(collectives) == {"all-reduce"}
    # Two sums a layer, and one each for the drafts' integers and floats; none along "data".
    assert len(collectives) <= 2 * target.config.layers + 2
    groups = re.findall(r"replica_groups=(?:mesh\S+ )?(\S+),", text)
    assert len(groups) == len(collectives) and set(groups) <= {"{{0,1},{2,3}}", "{'model'}"}
    tables = sum(leaf.nbytes for leaf in jax.tree.leaves(state.draft)) // 4
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= tables > 4 * memory.temp_size_in_bytes


def test_step_updates_each_devices_cache_in_place():
    target = models.from_pretrained(FOLDER, mesh=EXPLICIT)
    state = jax.eval_shape(lambda t: specjax.init(t, None, PROMPTS, max_new_tokens=4), target)

    def widen(array):
        shape = *array.shape[:4], 9999, array.shape[5]
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=array.sharding)

    state = dataclasses.replace(state, cache=jax.tree.map(widen, state.cache))
    size = sum(array.size for array in jax.tree.leaves(state.cache))  # 4 B, 4 devices
    memory = jitted_step.lower(target, None, state).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= size > 4 * memory.temp_size_in_bytes


class Fickle(drafters.DraftModel):
    """Its drafts are wrong on all but the first device along "model"."""

    def propose(self, state, context):
        state, proposal = super().propose(state, context)
        tokens = proposal.tokens + jax.lax.axis_index("model")
        return state, dataclasses.replace(proposal, tokens=tokens)


jax.tree_util.register_pytree_node_class(Fickle)


def test_a_batch_that_does_not_divide_with_a_draft_model_that_devices_disagree_on(expected):
    own = options(slice(3))
    with jax.set_mesh(AUTO):
        target = models.from_pretrained(FOLDER, mesh=AUTO)
        drafter = Fickle(target, depth=2)
        result = specjax.generate(
            target, drafter, PROMPTS[:3], **own, capacity=CAPACITY, adaptive=False
        )
    assert outputs(result) == expected[:3]
    assert (result.accepted >= result.rounds).all()


def test_continuous_batching_in_a_short_pool_of_pages(expected):
    order = [3, 0, 1, 2, 0, 3, 1]
    requests = [specjax.Request(PROMPTS[i], id=i, **options(slice(i, i + 1))) for i in order]
    with jax.set_mesh(EXPLICIT):
        target = models.from_pretrained(FOLDER, mesh=EXPLICIT).paged(pages=24, page_size=4)
        done = specjax.generate_many(
            target, drafters.Lookup(4), requests, rows=4, capacity=CAPACITY
        )
        got = sorted((each.id, each.tokens) for each in done)
    assert got == sorted((i, expected[i]) for i in order)


def test_a_head_on_a_recurrent_target_drafts_as_on_one_device():
    def rounds(mesh):
        folder = GOLDEN.parents[1] / "drafters" / "golden" / "qwen3_5"
        target = models.from_pretrained(folder, mesh=mesh)
        head = drafters.from_pretrained(folder, target, width=2, depth=2, nodes=4)
        state = specjax.init(target, head, PROMPTS, max_new_tokens=9, adaptive=False)
        for _ in range(8):
            state, info = jitted_step(target, head, state)
            yield np.array([info.tree.tokens, info.tree.parents]).tolist(), outputs(state.result())

    assert list(rounds(EXPLICIT)) == list(rounds(None))


def test_windows_in_pages_past_their_length():
    def texts(target, drafter):
        own = options(ALL) | {"max_new_tokens": 40, "eos_token_ids": ()}
        return outputs(specjax.generate(target, drafter, PROMPTS, **own, adaptive=False))

    target = models.from_pretrained(GOLDEN / "gemma3", mesh=EXPLICIT).paged(pages=44, page_size=4)
    plain = texts(models.from_pretrained(GOLDEN / "gemma3"), None)
    assert texts(target, drafters.Lookup(4)) == plain


def test_scores_are_those_of_one_device():
    """Each replica has forks of its own to go back to."""
    load = functools.partial(models.from_pretrained, FOLDER, dtype="float32", max_context=512)
    texts = branching_texts(np.random.default_rng(0), 24, 512, 20)
    split, whole = (
        specjax.score(model, texts, logprobs=1)
        for model in (load(mesh=EXPLICIT).paged(pages=2), load())
    )
    np.testing.assert_allclose(split.logprobs, whole.logprobs, atol=1e-3)
    np.testing.assert_allclose(split.top_logprobs, whole.top_logprobs, atol=1e-3)


def test_two_meshes_are_refused():
    target, model = (models.from_pretrained(FOLDER, mesh=mesh) for mesh in (EXPLICIT, AUTO))
    with pytest.raises(ValueError, match="must be on one mesh"):
        specjax.init(target, drafters.DraftModel(model), PROMPTS, max_new_tokens=2)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K"])  # a head is half a block of Q4_K
def test_quantized_matrices_are_split_between_blocks(kind, tmp_path):
    rng, tokens = np.random.default_rng(0), np.arange(4, 16, dtype=np.int32)[None]
    contents = tiny_gguf.llama(256, 40, lambda name, rows: random_rows(rng, kind, rows, 256)[0])
    file = tiny_gguf.write(tmp_path / "a.gguf", *contents)
    load = functools.partial(models.from_pretrained, file, dtype="float32", implementation="xla")
    whole, split = load(), load(mesh=jax.make_mesh((2,), ("model",)))
    np.testing.assert_allclose(score(split, tokens), score(whole, tokens), atol=2e-3)
    layer = split.tree.layers[0]
    assert layer.mixer.qkv.matrix.dtype == layer.mlp.down.matrix.dtype == np.uint8


def test_each_replica_shares_and_caches_prefixes_of_its_own():
    def no_sevens(logits, history):
        return logits.at[7].set(-jnp.inf)

    model = models.from_pretrained(GOLDEN / "mistral", mesh=EXPLICIT)
    paged = models.from_pretrained(FOLDER, mesh=EXPLICIT).paged(pages=32, page_size=4)
    # The twelfth token fills a page, which a replica's second row then shares with its first.
    for target, expected in (model, [11] * 4), (paged, [11, 12, 11, 12]):
        prompts, cache = [PROMPTS[0]] * 4, specjax.PrefixCache()
        own = {"max_new_tokens": 4, "eos_token_ids": (), "logits_processor": no_sevens}
        first = specjax.generate(target, None, prompts, prefix_cache=cache, **own)
        assert np.asarray(first.cached_tokens).tolist() == [0, 7, 0, 7]
        prompts = [PROMPTS[0] + outputs(first)[0] + [tail] for tail in range(4)]
        cached = specjax.generate(target, None, prompts, prefix_cache=cache, **own)
        assert np.asarray(cached.cached_tokens).tolist() == expected
        cache.clear()
        assert outputs(cached) == outputs(
            specjax.generate(target, None, prompts, prefix_cache=cache, **own)
        )
