"""A mixture of experts against NumPy, in each weight format."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.instruction_sets import runnable_sets
from support.packing import weights_of
from support.quantized import linear_of, random_rows

from specjax._backends import cpu
from specjax._nn import experts as module
from specjax._nn.experts import Experts
from specjax._nn.formats import compressed
from specjax._nn.formats.arena import Arena
from specjax._nn.layer import LayerConfig
from specjax._nn.linear import Linear

TOKENS, HIDDEN, WIDTH, COUNT, TOP_K, SCALE = 40, 64, 64, 20, 3, 0.5
EVERY = np.ones(TOKENS, bool)


def matrix(rng, kind, rows, implementation, gated):
    """A `Linear` of 64 inputs, and the weights that it stands for."""
    if kind == "quantized":
        kinds = ["Q4_0", "Q8_0"] if gated else ["Q5_1"]
        parts, values = zip(*(random_rows(rng, each, rows, 64) for each in kinds), strict=True)
        return linear_of(parts, implementation, gated=gated), np.concatenate(values)
    dtype = np.dtype(np.float32 if kind == "float32" else jnp.bfloat16)
    values = rng.normal(0, 0.1, (rows * (1 + gated), 64)).astype(dtype)
    if kind == "compressed":
        stored = compressed.pack([values], dtype, gated, Arena())
        made = Linear(stored, None, 64, rows, gated, format="compressed")
    else:
        made = weights_of(values, dtype, packed=implementation == "ffi", gated=gated)
    return made, values.astype(np.float32)


@functools.cache
def mixture(kind, implementation):
    """The record, an input, and the result by the definition."""
    rng, stacks, values = np.random.default_rng(0), [], []
    for rows, gated in (WIDTH, True), (HIDDEN, False):
        each = [matrix(rng, kind, rows, implementation, gated) for _ in range(COUNT)]
        stacks.append(jax.tree.map(lambda *arrays: np.stack(arrays), *(made for made, _ in each)))
        values.append([weights for _, weights in each])
    router, gates = matrix(rng, "float32", COUNT, implementation, False)
    x, norm = rng.standard_normal((TOKENS, HIDDEN), np.float32), rng.uniform(0.5, 1.5, HIDDEN)
    expected = x.astype(float)
    for out, normed in zip(expected, x / np.sqrt((x * x).mean(1))[:, None] * norm, strict=True):
        odds = np.exp(gates @ normed)
        chosen = np.argsort(-odds)[:TOP_K]
        for expert in chosen:
            gate, up = np.split(values[0][expert] @ normed, 2)
            inner = gate / (1 + np.exp(-gate)) * up
            out += SCALE * odds[expert] / odds[chosen].sum() * (values[1][expert] @ inner)
    return Experts(norm.astype(np.float32), router, *stacks, None, TOP_K, True, None), x, expected


def apply(experts, x, live):
    implementation = "ffi" if experts.down.packed else "xla"
    return experts(x, live, LayerConfig(0.0, implementation, residual_scale=SCALE))


run = jax.jit(apply)


def assert_close(kind, found, x, expected):
    error, added = abs(found - expected), (expected - x).std()
    assert error.max() < (1e-4 if kind == "float32" else 0.25) * added
    assert error.mean() < 0.02 * added


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "compressed", "quantized"])
def test_on_ffi_a_tokens_bits_do_not_depend_on_the_others(kind):
    """With one token the threads share each matmul, and with all they take whole experts."""
    experts, x, expected = mixture(kind, "ffi")
    for name in runnable_sets():
        with cpu.forced(name):
            together = np.asarray(run(experts, x, EVERY))
            assert_close(kind, together, x, expected)
            for live in np.arange(TOKENS) == 7, np.arange(TOKENS) % 9 == 0:
                alone = run(experts, np.where(live[:, None], x, np.float32("nan")), live)
                np.testing.assert_array_equal(np.asarray(alone)[live], together[live])


@pytest.mark.parametrize("kind", ["float32", "quantized"])
def test_xla_on_a_cpu_and_as_an_accelerator_runs_it(kind, monkeypatch):
    experts, x, expected = mixture(kind, "xla")
    assert_close("float32", run(experts, x, EVERY), x, expected)
    monkeypatch.setattr(module, "looping_on_cpu", lambda _, loop, at_once: at_once())
    assert_close("float32", jax.jit(lambda *a: apply(*a))(experts, x, EVERY), x, expected)


def test_all_tokens_may_choose_the_same_experts(implementation):
    experts, x, expected = mixture("float32", implementation)
    alike = x[:1].repeat(TOKENS, 0)
    assert_close("float32", run(experts, alike, EVERY), x[:1], expected[:1])


def test_a_nan_stays_in_its_token_and_one_in_the_router_shows(implementation):
    experts, x, expected = mixture("float32", implementation)
    poisoned = x.copy()
    poisoned[0, 5] = np.nan
    found = np.asarray(run(experts, poisoned, EVERY))
    assert np.isnan(found[0]).all()
    assert_close("float32", found[1:], x[1:], expected[1:])

    gates = np.array(experts.router.matrix)
    gates.flat[0] = np.nan
    router = dataclasses.replace(experts.router, matrix=gates)
    assert np.isnan(run(dataclasses.replace(experts, router=router), x, EVERY)).all()


@pytest.mark.parametrize(("tokens", "held", "size"), [(1, 20, 1), (9, 4, 4), (30, 20, 4)])
def test_there_are_tiles_enough_for_any_routing(tokens, held, size):
    rng, assign = np.random.default_rng(0), jax.jit(module._assign_tiles, static_argnums=(1, 2))
    for _ in range(200):
        # From skewed to even, with some choices among another device's experts.
        odds = rng.dirichlet(np.full(held + 2, rng.choice([0.3, 100]))) + 1e-6
        draws = [rng.choice(held + 2, 3, False, odds / odds.sum()) for _ in range(tokens)]
        chosen = np.array(draws, np.int32) - 1
        owners, places = map(np.asarray, assign(chosen, held, size))
        own = (chosen >= 0) & (chosen < held)
        assert len(set(places[own])) == own.sum()
        np.testing.assert_array_equal(owners[places[own] // size], chosen[own])
        assert (places[~own] >= len(owners) * size).all()
        assert (owners < held).sum() == (-(-np.bincount(chosen[own]) // size)).sum()


@pytest.mark.parametrize("kind", ["bfloat16", "quantized"])
def test_xla_neither_widens_nor_multiplies_the_experts_that_are_not_chosen(kind):
    experts, x, _ = mixture(kind, "xla")

    def many(matrices):
        shape = jax.ShapeDtypeStruct((2000, *matrices.matrix.shape[1:]), matrices.matrix.dtype)
        return dataclasses.replace(matrices, matrix=shape)

    wide = dataclasses.replace(experts, gate_up=many(experts.gate_up), down=many(experts.down))
    compiled = run.lower(wide, x[:2], EVERY[:2]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < wide.routed_bytes / 20
    # A product takes two for each weight. Older XLAs count one for a widening fused into a slice.
    assert compiled.cost_analysis()["flops"] < 2 * (2000 * 3 * HIDDEN * WIDTH)


def test_the_kernel_refuses_matrices_of_other_sizes():
    experts, x, _ = mixture("float32", "ffi")
    fewer = dataclasses.replace(experts.down, matrix=experts.down.matrix[1:])
    narrow = dataclasses.replace(experts.gate_up, matrix=experts.gate_up.matrix[:, 1:])
    for changes in {"down": fewer}, {"gate_up": narrow}, {"top_k": COUNT + 1}:
        with pytest.raises(jax.errors.JaxRuntimeError, match="specjax expected"):
            run(dataclasses.replace(experts, **changes), x, EVERY).block_until_ready()
