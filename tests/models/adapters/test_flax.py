"""Targets from functions, Linen modules and NNX modules."""

import functools
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support.wrapped_models import POSITIONS, TEXT, assert_computes, read, temporaries

import specjax
from specjax import drafters, models, testing

VOCAB, CONTEXT = 19, 32


class LinenModel(nn.Module):
    attention_fn: Callable = nn.dot_product_attention
    window: int = 9999
    decode: bool = False
    dtype: Any = None
    layer: Any = nn.MultiHeadAttention

    @nn.compact
    def __call__(self, tokens, positions=None):
        index = jnp.arange(tokens.shape[1])
        mask = (index[:, None] >= index) & (index[:, None] - index < self.window)
        x = nn.Embed(VOCAB, 8, dtype=self.dtype)(tokens)
        x += nn.Embed(CONTEXT, 8, dtype=self.dtype)(index if positions is None else positions)
        options = {"attention_fn": self.attention_fn, "decode": self.decode, "dtype": self.dtype}
        x += self.layer(2, name="attention", **options)(x, mask=mask[None, None])
        return nn.Dense(VOCAB, dtype=self.dtype)(x)


class NnxModel(nnx.Module):
    """Calls one layer twice, with grouped queries, and is in training mode."""

    def __init__(self, rngs):
        self.tokens, self.positions = (nnx.Embed(n, 8, rngs=rngs) for n in (VOCAB, CONTEXT))
        self.attention = nnx.MultiHeadAttention(2, 8, num_kv_heads=1, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, tokens, positions):
        x = self.tokens(tokens) + self.positions(positions)
        for _ in range(2):
            x += self.dropout(self.attention(x, is_causal=True))
        return self.tokens.attend(x)


def random_like(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


@pytest.fixture(scope="module")
def variables():
    return random_like(jax.eval_shape(LinenModel().init, jax.random.key(0), TEXT))


@pytest.fixture(scope="module")
def expected(variables):
    return jax.jit(LinenModel().apply)(variables, TEXT)


def cached(model, variables):
    return models.from_linen(model, variables, cache=True, max_context=CONTEXT)


@pytest.mark.parametrize("cache", [False, True])
def test_a_linen_module(variables, expected, cache):
    target = models.from_linen(LinenModel(), variables, cache=cache, max_context=CONTEXT)
    assert_computes(target, expected)
    testing.check_target(target)


@pytest.mark.long
@pytest.mark.thorough
def test_a_linen_module_in_bfloat16_that_has_a_cache_of_flaxs(variables):
    target = cached(LinenModel(decode=True, dtype=jnp.bfloat16), variables)
    assert jax.eval_shape(lambda: target.init_cache(1, 4))[0][0].dtype == jnp.bfloat16
    testing.check_target(target)


@pytest.mark.long
def test_an_nnx_module_is_left_as_it_was_and_followed_through_updates():
    model = jax.jit(lambda: NnxModel(nnx.Rngs(0)))()
    target = models.from_nnx(model, cache=True, max_context=CONTEXT)
    testing.check_target(target)
    assert model.attention.attention_fn is nnx.dot_product_attention
    assert not model.dropout.deterministic

    nnx.update(model, random_like(nnx.state(model, nnx.Param)))
    reference = nnx.clone(model)
    reference.eval()
    assert_computes(target, jax.jit(NnxModel.__call__)(reference, TEXT, POSITIONS))


@pytest.mark.skipif(not hasattr(nnx, "RoPE"), reason="this Flax has no rotary embedding")
def test_nnxs_rotary_embedding():
    def build():
        model = NnxModel(nnx.Rngs(0))
        rotating = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE(100.0))
        model.attention.attention_fn = rotating
        model.dropout.deterministic = True
        return model

    model = nnx.eval_shape(build)
    nnx.update(model, random_like(nnx.state(model, nnx.Param)))
    model.dropout.rngs = None
    target = models.from_nnx(model, cache=True, max_context=CONTEXT)
    assert_computes(target, jax.jit(NnxModel.__call__)(model, TEXT, POSITIONS))


@pytest.mark.long
def test_a_function_with_its_own_attention_and_a_window():
    def apply(params, tokens, positions):
        x = (params[tokens] * jnp.cos(positions)[..., None])[:, :, None]
        attend = models.with_cache(jax.nn.dot_product_attention, window=3)
        near = jnp.abs(positions[:, :, None] - positions[:, None]) < 3
        return attend(x, x, x, None, near[:, None], is_causal=True)[:, :, 0] @ params.T

    params = random_like(np.empty((VOCAB, 8)))
    target = models.from_function(apply, params, cache=True)
    assert_computes(target, jax.jit(apply)(params, TEXT, POSITIONS))
    testing.check_target(target)


@pytest.mark.parametrize("cache", [False, True])
def test_a_nan_does_not_outlive_its_request(variables, expected, cache):
    poisoned = jax.tree.map(np.copy, variables)
    poisoned["params"]["Embed_0"]["embedding"][17] = np.nan
    target = models.from_linen(LinenModel(), poisoned, cache=cache, max_context=CONTEXT)
    logits, used = read(target, np.full_like(TEXT, 17))
    assert np.isnan(logits).all()
    np.testing.assert_allclose(read(target, TEXT, used)[0], expected, atol=1e-4)


def test_check_target_finds_what_the_replacement_loses(variables):
    with pytest.raises(AssertionError, match=r'(?s)^The model .*"window".*masks 2 of 32 tokens'):
        testing.check_target(cached(LinenModel(window=30), variables))


@pytest.mark.parametrize(
    ("masking", "window", "seen"),
    [
        ({}, None, "first position, call 0 of attention masks 7 of 8"),
        ({"mask": np.tri(8, dtype=bool) | (np.arange(8) < 3)}, None, "first .* masks 2 of 8"),
        ({"is_causal": True}, 3, "last .* masks 5 of 8"),
        ({"is_causal": True, "mask": np.ones((1, 1, 1, 8), bool)}, None, "^None$"),
    ],
    ids=["none", "prefix", "no such window", "padding"],
)
def test_a_mask_that_is_not_the_caches_is_seen(masking, window, seen):
    def attention(query, key, value, mask=None, **options):
        return jax.nn.dot_product_attention(query, key, value, mask=mask, **options)

    def apply(params, tokens, positions):
        x = params[tokens][:, :, None]
        return models.with_cache(attention, window=window)(x, x, x, **masking)[:, :, 0]

    target = models.from_function(apply, np.eye(6, dtype=np.float32), cache=True, max_context=8)
    assert re.search(seen, str(target._lost_mask()))


def test_the_cache_is_neither_copied_nor_transposed():
    def apply(params, tokens, positions):
        x = params[tokens].reshape(*tokens.shape, 2, -1)
        return models.with_cache(nn.dot_product_attention)(x, x, 2 * x)[:, :, 0, :5]

    target = models.from_function(apply, np.ones((5, 512), np.float32), cache=True)
    assert temporaries(target, drafters.DraftModel(target, depth=2)) < 0.2


def test_numpy_weights_go_to_the_device_once(variables):
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(cached(LinenModel(), variables)))


@pytest.mark.long
def test_generation_without_a_cache_and_with_new_weights_traces_once(variables):
    class Traces:
        count = 0

    def generate(variables):
        def method(module, tokens):
            Traces.count += 1
            return module(tokens)

        target = models.from_linen(LinenModel(), variables, method=method, max_context=CONTEXT)
        return specjax.generate(target, drafters.Lookup(4), [[1, 2, 3], [4]], max_new_tokens=99)

    counts, apply = [], jax.jit(LinenModel().apply)
    for weights in variables, random_like(variables, seed=1):
        result = generate(weights)
        counts.append(Traces.count)
        assert result.lengths.tolist() == [CONTEXT - 3, CONTEXT - 1]
        assert (result.rounds < result.lengths - 1).all()
        text = np.array([[4, *result.tokens[1, : CONTEXT - 1]]])
        np.testing.assert_array_equal(apply(weights, text).argmax(-1)[:, :-1], text[:, 1:])
    assert counts[0] == counts[1] > 0


SCALE = 1.0


def test_only_a_wrapper_that_computes_the_same_shares_a_program(variables, monkeypatch):
    def wrappers(window, table=POSITIONS):
        model, settings = LinenModel(window=window), {"window": [window]}
        targets = [
            models.from_linen(model, variables),
            models.from_function(model.apply, variables, cache=True),
            models.from_function(lambda p, t: model.apply(p, t) * SCALE + table, variables),
            models.from_function(lambda p, t, k=window: k, variables),
            models.from_function(functools.partial(lambda p, t, s: s, s=settings), variables),
            models.from_nnx(
                nnx.eval_shape(lambda: nnx.Dropout(0.5)), method=lambda m, t: settings["window"]
            ),
        ]
        return [jax.tree.structure(target) for target in targets]

    first = wrappers(3)
    assert wrappers(3) == first
    assert (
        jax.tree.structure(models.from_linen(LinenModel(window=3), variables, cache=True))
        != first[0]
    )
    assert all(a != b for a, b in zip(wrappers(4), first, strict=True))
    assert wrappers(3, POSITIONS + 1)[2] != first[2]
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert wrappers(3)[2] != first[2]


class Base:
    inherited = 1.0


class Settings(Base):
    __slots__ = "slot", "table", "values"

    def __init__(self):
        self.slot, self.table, self.values = 1.0, np.ones(2), {"scale": 1.0}

    @property
    def doubled(self):
        return 2 * self.slot

    def tripled(self):
        return 3 * self.slot


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda s: lambda p, t: p[t] * s.doubled,
        lambda s: lambda p, t: p[t] * s.tripled(),
        lambda s: lambda p, t: p[t] * s.inherited,
        lambda s: lambda p, t: p[t] * Base.inherited,
        lambda s: lambda p, t: p[t] * s.values.get("scale"),
        lambda s: lambda p, t: p[t] * s.table.T,
        lambda s: lambda p, t: p[t] * Settings.tripled(s),
        lambda s: functools.partial(lambda p, t, settings: p[t] * settings.inherited, settings=s),
    ],
)
def test_a_value_that_changed_is_used_however_it_is_read(wrapper, monkeypatch):
    settings, run = Settings(), jax.jit(lambda target: target.logits(np.zeros((1, 1), int)))

    def wrap():
        return models.from_function(wrapper(settings), np.ones((2, 2), np.float32))

    before = np.array(run(wrap()))
    assert jax.tree.structure(wrap()) == jax.tree.structure(wrap())
    monkeypatch.setattr(Base, "inherited", 5.0)
    settings.slot = settings.values["scale"] = settings.table[:] = 5.0
    np.testing.assert_array_equal(run(wrap()), 5 * before)


def test_a_training_loops_other_variables_do_not_recompile(variables, monkeypatch):
    def wrapper(step, model):
        state = TrainState(step, model.apply, random_like(variables, step), None, None)
        monkeypatch.setitem(globals(), "logits", np.zeros(step))
        target = models.from_function(lambda p, t: state.apply_fn(p, t).logits, state.params)
        return jax.tree.structure(target)

    assert wrapper(0, LinenModel()) == wrapper(1, LinenModel()) != wrapper(1, LinenModel(window=3))


def test_a_new_nnx_module_does_not_recompile():
    shapes = (nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))) for _ in range(2))
    one, other = (jax.tree.map(lambda x: np.zeros(x.shape), model) for model in shapes)
    structure = jax.tree.structure
    assert structure(models.from_nnx(one)) == structure(models.from_nnx(other))


def own_attention(query, key, value, mask=None):
    return nn.dot_product_attention(query, key, value, mask=mask)


def biased(query, key, value, mask=None):
    return models.with_cache(nn.dot_product_attention)(query, key, value, bias=1.0, mask=mask)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LinenModel(own_attention), "own_attention uses no cache"),
        (LinenModel(biased), "cannot take bias"),
        (LinenModel(layer=nn.remat(nn.MultiHeadAttention)), "inside scan, remat"),
    ],
)
def test_attention_that_cannot_be_cached_is_refused(variables, model, message):
    with pytest.raises(ValueError, match=message):
        specjax.generate(cached(model, variables), None, [[1]], max_new_tokens=1)


def test_bad_arguments_are_named(variables):
    def run(apply, **options):
        target = models.from_function(apply, np.eye(3), **options)
        specjax.generate(target, None, [[1]], max_new_tokens=1)

    for call, message in [
        (lambda: models.from_linen(LinenModel, variables), "an instance of flax.linen.Module"),
        (lambda: models.from_linen(LinenModel(), variables["params"]), '"params": params'),
        (lambda: models.from_linen(LinenModel(), variables, method="x"), "a method of LinenModel"),
        (lambda: specjax.init(LinenModel(), None, [[1]], max_new_tokens=1), "use .*from_linen"),
        (lambda: models.from_nnx(LinenModel()), "an instance of flax.nnx.Module"),
        (lambda: models.from_tunix(nnx.Dropout(0.5)), "tunix's Qwen3 or Llama3, got flax"),
        (lambda: models.from_function(len, {"a": "b"}), r"hold str at \['a'\]"),
        (lambda: models.from_function(len, (), eos_token_ids="</s>"), "must hold integers"),
        (lambda: models.with_cache(lambda q, k, v: q), "an argument named mask"),
        (lambda: run(lambda p, t: (p[t], None)), "logits alone, got tuple"),
        (lambda: run(lambda p, t: p[t[:, -1]]), r"logits \[B, T, V\]"),
        (lambda: run(lambda p, t, _: p[t], cache=True), "the model ran none"),
        (lambda: run(lambda p, t, attention_mask=None: p[t], cache=True), "takes attention_mask"),
        (lambda: run(lambda p, t: p[t], cache=True), r"tokens \[1, 1\] and their positions"),
        (lambda: run(lambda p, t, train: p[t]), "such as train=False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
