"""Models with experts: quantized, with new weights, and in the tree budget.

Their logits are compared with transformers' beside those of the other families.
"""

from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import tiny_gguf
from support.checkpoints import saved
from support.quantized import random_rows
from support.weights import assert_same_weights

import specjax
from specjax import drafters, fitting, models
from specjax._drafting import weight_bytes
from specjax._state import tree_budget
from specjax._state.cost import cost_table
from specjax._targets import chain
from specjax.models import _decoder
from specjax.models._expert_costs import experts_touched

GOLDEN = Path(__file__).parent / "golden"
WIDTH, COUNT = 256, 3
MLP = "model.layers.0.mlp"


def load(name, **options):
    return models.from_pretrained(name, **{"dtype": "float32", "implementation": "xla"} | options)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A GGUF file with quantized experts, and one of F32 with what the gguf package reads in it."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("gguf")
    metadata, tensors = tiny_gguf.llama(
        WIDTH, 40, lambda _, rows: rng.standard_normal((rows, WIDTH), np.float32) / 16
    )
    metadata = {key.replace("llama.", "qwen3moe."): value for key, value in metadata.items()}
    sizes = {"expert_count": COUNT, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
    sizes["expert_shared_feed_forward_length"] = 0  # as in Qwen3-Coder's files
    metadata |= {f"qwen3moe.{key}": value for key, value in sizes.items()}
    metadata["general.architecture"] = "qwen3moe"
    tensors |= {f"blk.0.attn_{x}_norm.weight": np.ones(WIDTH // 2, np.float32) for x in "qk"}
    tensors["blk.0.ffn_gate_inp.weight"] = tensors["blk.0.ffn_gate.weight"][:COUNT]
    quantized, floats = {}, {}
    for part, kind in {"gate": "Q4_K", "up": "Q5_0", "down": "Q6_K"}.items():
        del tensors[f"blk.0.ffn_{part}.weight"]
        rows, weights = random_rows(rng, kind, COUNT * WIDTH, WIDTH)
        object.__setattr__(rows, "blocks", rows.blocks.reshape(COUNT, WIDTH, -1))
        name = f"blk.0.ffn_{part}_exps.weight"
        quantized[name], floats[name] = rows, weights.reshape(COUNT, WIDTH, WIDTH)
    miscounted = metadata | {"qwen3moe.expert_count": 2}
    return (
        tiny_gguf.write(folder / "quantized.gguf", metadata, tensors | quantized),
        tiny_gguf.write(folder / "floats.gguf", metadata, tensors | floats),
        tiny_gguf.write(folder / "miscounted.gguf", miscounted, tensors | quantized),
    )


def test_a_gguf_files_experts_stay_quantized(files, implementation):
    model, plain = load(files[0], implementation=implementation), load(files[1])
    assert_same_weights(model, plain)
    assert model.layers[0].mlp.routed_bytes < plain.layers[0].mlp.routed_bytes / 5
    assert model.sources.block_types == ["Q4_K", "Q5_0", "Q6_K"]


def test_a_wrong_count_of_experts_is_refused_by_name(files, tmp_path):
    with pytest.raises(ValueError, match=r"_exps\.weight' has shape \(3, 256, 256\), .* 2 matr"):
        load(files[2])
    tensors = load_file(GOLDEN / "qwen3_moe" / "model.safetensors")
    del tensors[f"{MLP}.experts.4.up_proj.weight"]
    with pytest.raises(ValueError, match=r"has no tensor '.*experts\.4\.up_proj\.weight'"):
        load(saved(tmp_path / "model", GOLDEN / "qwen3_moe", tensors))


@pytest.mark.parametrize("stacked", [False, True])
def test_quantize_rounds_the_experts_and_not_the_router(stacked, implementation, tmp_path):
    like, kind = GOLDEN / "qwen3_moe", gguf.GGMLQuantizationType.Q8_0
    tensors = load_file(like / "model.safetensors")

    def rounded(name, tensor):
        exact = tensor.ndim == 1 or tensor.shape[1] % 32 or name.endswith("mlp.gate.weight")
        return tensor if exact else gguf.dequantize(gguf.quantize(tensor, kind), kind)

    expected = saved(tmp_path / "expected", like, {k: rounded(k, v) for k, v in tensors.items()})
    if stacked:
        for stack, parts in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            names = [[f"{MLP}.experts.{i}.{part}_proj.weight" for part in parts] for i in range(7)]
            each = [np.concatenate([tensors.pop(name) for name in own]) for own in names]
            tensors[f"{MLP}.experts.{stack}_proj"] = np.stack(each)
    given = saved(tmp_path / "given", like, tensors)
    model = load(given, quantize="q8_0", implementation=implementation)
    assert model.layers[0].mlp.gate_up.quantized
    assert_same_weights(model, load(expected))


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("qwen3_moe", [f"{MLP}.experts.2.up_proj.weight", f"{MLP}.experts.6.down_proj.weight"]),
        ("granitemoe", ["model.layers.1.block_sparse_moe.input_linear.weight"]),
    ],
)
def test_with_weights_replaces_some_experts(name, changed, implementation, tmp_path):
    tensors = load_file(GOLDEN / name / "model.safetensors")
    new = {key: -2 * tensors[key] for key in changed}
    model = load(GOLDEN / name, implementation=implementation)
    updated = models.with_weights(model, new)
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    assert_same_weights(updated, load(saved(tmp_path / "model", GOLDEN / name, tensors | new)))
    assert_same_weights(model, load(GOLDEN / name))


def test_with_weights_rounds_an_expert_to_its_own_type(files, implementation):
    values = np.random.default_rng(1).normal(0, 0.01, (WIDTH, WIDTH)).astype(np.float32)
    new = {f"{MLP}.experts.1.gate_proj.weight": values}
    updated = models.with_weights(load(files[0], implementation=implementation), new)
    assert_same_weights(updated, models.with_weights(load(files[1]), new), atol=0.004)


@pytest.mark.long
@pytest.mark.thorough
def test_gradients_agree_with_finite_differences():
    model = load(GOLDEN / "qwen3_moe")
    block = chain(jnp.arange(6, dtype=jnp.int32)[None], jnp.zeros(1, "int32"), jnp.full(1, 6))

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        return (model.forward(model.init_cache(1, 6), block)[0].logits ** 2).mean()

    gradient, rng = loss(model)[1], np.random.default_rng(0)
    for part in "router", "gate_up", "down":
        own, slope = (getattr(each.layers[0].mlp, part).matrix for each in (model, gradient))
        step = 1e-3 * (slope / abs(slope).max() + 0.1 * rng.standard_normal(own.shape, "f"))
        above, below = (
            loss(jax.tree.map(lambda x, own=own, by=by: x + by if x is own else x, model))[0]
            for by in (step, -step)
        )
        assert float(above - below) / 2 == pytest.approx(float((slope * step).sum()), rel=0.02)


def test_experts_touched_is_the_mean_over_random_routings():
    ranks = np.random.default_rng(0).random((400, 12, 128)).argsort(-1)
    touched = np.logical_or.accumulate(ranks < 8, 1).sum(2).mean(0)
    np.testing.assert_allclose(experts_touched(np.arange(1, 13), 128, 8), touched, rtol=0.02)


def test_the_cost_of_a_pass_follows_the_bytes_that_it_reads(monkeypatch):
    """On a machine whose arithmetic is free."""
    monkeypatch.setattr(_decoder, "default_cost", lambda *_: specjax.Cost((1, 2), (1.0, 1.0)))
    model = load(GOLDEN / "qwen3_moe", implementation="ffi")
    routed = sum(layer.mlp.routed_bytes for layer in model.layers)
    rest = sum(leaf.nbytes for leaf in jax.tree.leaves((model.layers, model.head))) - routed
    read = rest + routed * np.array([3, 3 + 3 * 4 / 7, 7]) / 7
    np.testing.assert_allclose(cost_table(None, model)[[1, 2, 500]], read / read[0], rtol=1e-3)
    assert weight_bytes((model.layers, model.head)) == pytest.approx(read[0], abs=2)


def test_fit_head_refuses_an_mtp_head_with_experts(tmp_path):
    with pytest.raises(ValueError, match="the target's experts"):
        fitting.fit_head(drafters.Mtp, load(GOLDEN / "qwen3_moe"), [[1]], tmp_path, steps=1)


def test_a_drafters_passes_are_not_charged_for_the_targets_experts(monkeypatch):
    monkeypatch.setattr(_decoder, "default_cost", lambda *_: specjax.Cost((1, 2), (1.0, 1.0)))
    monkeypatch.setattr(tree_budget, "SMALLEST_COSTED_MODEL", 0)
    model = load(GOLDEN / "qwen3_moe", implementation="ffi")
    drafter, costs = drafters.DraftModel(model, width=4, depth=2), cost_table(None, model)
    budget = tree_budget.TreeBudget.start(model, drafter, costs, 1, drafter.nodes, ())
    assert costs[5] > 1.2
    assert budget._drafting_cost(jnp.ones(1, bool), jnp.int32(2)) == pytest.approx(2)
