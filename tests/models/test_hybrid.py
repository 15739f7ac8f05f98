"""Qwen3.5, whose recurrent layers keep a state that no length can roll back."""

import dataclasses
import functools
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.dirty import after_nan
from support.recurrent_cases import random_paths, random_trees
from support.toys import BUSHY, Scripted, outputs

import specjax
from specjax import Block, models
from specjax._backends import cpu
from specjax._checkpoint.families import parse
from specjax._nn.delta_net import DeltaNet
from specjax._targets import chain

pytestmark = pytest.mark.thorough

GOLDEN = Path(__file__).parent / "golden_hybrid"
NODES, LENGTH, SLOTS, TAPS = 12, 72, 900, (2, 0, 1)
jit_chain = jax.jit(chain)


@functools.cache
def load(name, implementation="ffi"):
    return models.from_pretrained(GOLDEN / name, dtype="float32", implementation=implementation)


@functools.partial(jax.jit, donate_argnums=1)
def advance(model, cache, block, path, count):
    """Tests share its programs: one for each checkpoint and implementation."""
    output, cache = model.forward(cache, dataclasses.replace(block, taps=TAPS))
    return output, model.commit(cache, block, path, count)


def dirty_cache(model):
    shapes = jax.eval_shape(lambda: model.init_cache(2, SLOTS))
    return after_nan(shapes)


def after_prompts(model, expected):
    """The outputs for the golden texts, read in chunks, and for the tree that follows them."""
    cache, chunks, count = dirty_cache(model), [], np.full(2, NODES, np.int32)
    for start in range(0, LENGTH, NODES):
        tokens = expected["tokens"][:, start : start + NODES]
        block = jit_chain(tokens, np.full(2, start, np.int32), count)
        output, cache = advance(model, cache, block, block.depths, count)
        chunks.append(output)
    parents, start = np.tile(expected["tree_parents"], (2, 1)), np.full(2, LENGTH, np.int32)
    tree = jax.jit(Block.from_tree)(expected["tree_tokens"], parents, start)
    text = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *chunks)
    return text, advance(model, cache, tree, tree.depths, 0 * count)[0]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_vision", "qwen3_5_moe"])
def test_prompts_trees_and_taps_match_transformers(name, implementation):
    expected = np.load(GOLDEN / name / "expected.npz")
    close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
    for kernels in dict.fromkeys([cpu.instruction_set(), "portable"]):
        with cpu.forced(kernels):
            text, tree = after_prompts(load(name, implementation), expected)
            close(tree.logits, expected["tree_logits"])
        close(text.logits, expected["logits"])
        close(text.features[:, :8], expected["hidden_states"][:, :, TAPS])


def test_a_bfloat16_checkpoint_runs_in_bfloat16():
    expected = np.load(GOLDEN / "qwen3_5_vision" / "expected.npz")
    model = models.from_pretrained(GOLDEN / "qwen3_5_vision")
    error = abs(after_prompts(model, expected)[0].logits - expected["logits"])
    assert (model.dtype, model.eos_token_ids) == (jnp.bfloat16, (3,))
    assert 0 < error.mean() < 0.02 * expected["logits"].std()


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(GOLDEN / "qwen3_5", tmp_path / "model"))


def test_rounds_of_mixed_acceptance_match_transformers(folder, implementation):
    """Token 0 is NaN: it fills padding and some rejected nodes. A row is NaN when reused."""
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    model = models.from_pretrained(folder, implementation=implementation)
    expected = dict(np.load(folder / "expected.npz"))
    rng, cache, start = np.random.default_rng(0), dirty_cache(model), np.zeros(2, np.int32)
    first_seen, restarts = {}, 0
    for _ in range(200):
        block = random_trees(rng, rng.integers(0, 4, (2, NODES), np.int32), start)
        path, count = random_paths(rng, block)
        count = np.minimum(count, LENGTH - start)
        tokens = block.tokens.copy()
        accepted = [(b, path[b, j], start[b] + j) for b in range(2) for j in range(count[b])]
        for b, node, position in accepted:
            tokens[b, node] = expected["tokens"][b, position]
        block = dataclasses.replace(block, tokens=tokens)
        output, cache = jax.tree.map(np.array, advance(model, cache, block, path, count))
        for b, node, position in accepted:
            logits = output.logits[b, node]
            assert abs(logits - expected["logits"][b, position]).max() < 1e-4
            if implementation == "ffi":  # not one bit depends on how the text was split
                assert (logits == first_seen.setdefault((b, position), logits)).all()
        ended = start + count == LENGTH
        for leaf, dirty in zip(*map(jax.tree.leaves, (cache, after_nan(cache))), strict=True):
            leaf[ended] = dirty[ended]
        start, restarts = np.where(ended, 0, start + count), restarts + ended.sum()
    assert restarts > 10


PROMPTS = [[0, 1, 4, 1, 5] * 30, [1], [2, 7] * 4, [3, 9, 9]]
BUDGET = 700


@pytest.fixture(scope="module")
def texts():
    """The prompts with their continuations, decoded one token a pass."""
    model, texts, one = load("qwen3_5"), [list(prompt) for prompt in PROMPTS], np.ones(2, np.int32)
    for pair in texts[:2], texts[2:]:
        cache = dirty_cache(model)
        for start in range(max(map(len, pair)) + BUDGET):
            tokens = np.int32([[text[start]] * NODES for text in pair])
            block = jit_chain(tokens, start * one, one)
            output, cache = advance(model, cache, block, tokens * 0, one)
            for text, logits in zip(pair, np.asarray(output.logits), strict=True):
                if len(text) == start + 1:
                    text.append(int(logits[0].argmax()))
    assert all(len(set(text[-50:])) > 10 for text in texts)
    return texts


def often_wrong(texts):
    return Scripted.knowing(texts, 0.3, vocab_size=47, capacity=SLOTS, parents=BUSHY)


def new_tokens(texts, i):
    return texts[i][len(PROMPTS[i]) :][:BUDGET]


def test_speculation_gives_plain_decodings_tokens_over_200_rounds(texts):
    result = specjax.generate(
        load("qwen3_5"), often_wrong(texts), PROMPTS, max_new_tokens=BUDGET, adaptive=False
    )
    assert outputs(result) == [new_tokens(texts, i) for i in range(len(PROMPTS))]
    assert ((result.rounds > 200) & (result.rounds < 400)).all()


def test_a_pass_updates_the_state_in_place_and_holds_few_copies(implementation):
    # With keys this long, a state is far larger than all that 64 nodes compute.
    dim, nodes, zeros = 1024, 64, np.zeros(1, np.int32)
    weights = np.zeros((3 * dim, 1, 4), np.float32), *np.zeros((2, 1), np.float32)
    net = DeltaNet(*weights, np.zeros(dim, np.float32), dim, 1e-6)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, x, block, count):
        cache, y = net.forward(state, x, block, implementation)
        return net.commit(*cache, block, block.depths, count, implementation), y

    state = jax.eval_shape(lambda: net.init_state(1))
    block = jax.eval_shape(chain, np.zeros((1, nodes), np.int32), zeros, zeros)
    x = np.zeros((1, nodes, 4 * dim + 2), np.float32)
    memory, size = run.lower(state, x, block, zeros).compile().memory_analysis(), 4 * dim * dim
    assert memory.alias_size_in_bytes >= size
    assert memory.temp_size_in_bytes < (0.1 if implementation == "ffi" else 9) * size


def config(**keys):
    return parse({"model_type": "qwen3_5_text"} | keys, {})


def test_absent_keys_take_the_defaults_of_transformers():
    read = config()
    assert read == parse({"model_type": "qwen3_5", "text_config": {}}, {})
    assert (read.vocab_size, read.head_dim, read.rotary_dim, read.tied) == (248320, 256, 64, False)
    assert dataclasses.astuple(read.delta) == ((True, True, True, False) * 8, 16, 32, 128, 128, 4)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "qwen3_next"}, "model_type='qwen3_next'"),
        ({"num_experts": 8}, "num_experts=8"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act='gelu_pytorch_tanh'"),
        ({"attn_output_gate": False}, "attn_output_gate=False"),
        ({"layer_types": ["sliding_attention"] * 32}, "'sliding_attention'"),
        ({"layer_types": ["full_attention"]}, "each of 32 layers"),
        ({"num_hidden_layers": 3}, "at least one 'full_attention'"),
        ({"linear_num_key_heads": 5}, "linear_num_key_heads=5 must divide"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor=1.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "partial_rotary_factor=0.1"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(folder, keys, named):
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text"} | keys))
    with pytest.raises(ValueError, match=re.escape(named)):
        models.from_pretrained(folder)
