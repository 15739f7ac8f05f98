"""Prompts that wait together compute their common prefix once, and nothing else changes."""

import chex
import jax
import numpy as np
import pytest
from support.prefixes import CAPACITY, computed_tokens, load, own_draws, random_text

import specjax
from specjax import Sampling, drafters, rules
from specjax._util.records import record

SYSTEM, FIRST, SECOND = random_text(0, 37), random_text(1, 20), random_text(2, 9)
PROMPTS = [SYSTEM + FIRST, SYSTEM + SECOND, SYSTEM + FIRST, [5, 6], SYSTEM + SECOND, [5, 6]]
CACHED = [0, 37, 56, 0, 45, 1]
OPTIONS = {"max_new_tokens": 6, "capacity": CAPACITY, "eos_token_ids": (), "logprobs": 0}


def generate(target, drafter, prompts=PROMPTS, **options):
    keys = jax.random.split(jax.random.key(0), len(prompts))
    options = OPTIONS | {"sampling": Sampling(1.0), "key": keys} | options
    return specjax.generate(target, drafter, prompts, **options)


def assert_as_if_alone(target, result, prompts=PROMPTS, atol=0):
    keys = jax.random.split(jax.random.key(0), len(prompts))
    for row, (prompt, key) in enumerate(zip(prompts, keys, strict=True)):
        tokens, logprobs = own_draws(target, prompt, key[None], 6)
        assert result.tokens[row].tolist() == tokens
        np.testing.assert_allclose(result.logprobs[row], logprobs, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("name", "implementation", "pages"),
    [
        ("llama", "ffi", None),
        # Too few pages for the requests if they did not share.
        pytest.param("llama", "ffi", 20, marks=[pytest.mark.long, pytest.mark.thorough]),
        pytest.param("llama", "xla", None, marks=[pytest.mark.long, pytest.mark.thorough]),
        pytest.param("gemma3", "ffi", 200, marks=[pytest.mark.long, pytest.mark.thorough]),
        pytest.param("qwen3_5", "ffi", None, marks=[pytest.mark.long, pytest.mark.thorough]),
    ],
)
def test_a_common_prefix_is_computed_once(name, implementation, pages):
    model = load(name, implementation)
    result = generate(model if pages is None else model.paged(pages=pages, page_size=8), None)
    assert result.cached_tokens.tolist() == CACHED
    assert_as_if_alone(model, result, atol=1e-4 * (implementation == "xla"))


@pytest.mark.long
@pytest.mark.parametrize("implementation", ["ffi", pytest.param("xla", marks=pytest.mark.thorough)])
def test_the_model_runs_only_what_is_not_cached_under_jit_too(implementation):
    model, lengths = load("llama", implementation), np.array([len(p) for p in PROMPTS])
    prompts = np.array([prompt + [0] * (57 - len(prompt)) for prompt in PROMPTS])

    @jax.jit
    def start(model, prompts, lengths):
        return specjax.init(model, None, prompts, prompt_lengths=lengths, **OPTIONS).result()

    with computed_tokens() as passes:
        result = jax.block_until_ready(start(model, prompts, lengths))
    assert result.cached_tokens.tolist() == CACHED
    assert sum(valid for _, valid in passes) == lengths.sum() - sum(CACHED)
    # XLA computes padding too, so there the rows that wait are left out of the pass.
    assert any(rows == 1 for rows, _ in passes) == (implementation == "xla")


@pytest.mark.long
@pytest.mark.thorough
def test_recycle_learns_the_text_that_was_not_computed():
    model, drafter, prompts = load("llama"), drafters.Recycle(4), [SYSTEM + FIRST + SYSTEM[:9]] * 2
    bias = Sampling(logit_bias=1e3 * (np.arange(model.vocab_size) == SYSTEM[9]))
    state = specjax.init(model, drafter, prompts, sampling=bias, adaptive=False, **OPTIONS)
    _, tree = jax.jit(specjax.propose)(model, drafter, state)
    assert state.result().cached_tokens.tolist() == [0, 65]
    assert tree.tokens[1].tolist() == SYSTEM[9:13]
    np.testing.assert_allclose(tree.chances[1], tree.chances[0], rtol=0.1)


@pytest.mark.long
@pytest.mark.thorough
def test_a_draft_model_and_a_head_draft_as_when_they_are_shown_every_pass(monkeypatch):
    model, prompts = load("qwen3_5"), [SYSTEM * 2, SYSTEM * 2 + FIRST, SYSTEM * 2]
    drafter = drafters.Merge(drafters.DraftModel(model, depth=2), load("mtp"))

    def first_tree():
        state = specjax.init(model, drafter, prompts, adaptive=False, **OPTIONS)
        _, tree = jax.jit(specjax.propose)(model, drafter, state)
        return tree, state.result().cached_tokens.tolist()

    shared, cached = first_tree()
    monkeypatch.setattr(type(drafter), "_skips_prefixes", False)
    whole, none = first_tree()
    assert (cached, none) == ([0, 73, 73], [0, 0, 0])
    chex.assert_trees_all_equal(shared, whole)


@record
class Counting(drafters.Lookup):
    def init(self, setup):
        return np.zeros(setup.batch, np.int32)

    def observe(self, state, seen):
        return state + seen.count


@pytest.mark.long
@pytest.mark.thorough
def test_a_users_drafter_is_shown_every_token():
    state = specjax.init(load("llama"), Counting(), PROMPTS, **OPTIONS)
    assert state.draft.tolist() == [len(prompt) for prompt in PROMPTS]


def test_what_cannot_share_refuses_a_prefix_cache():
    model, cache = load("llama"), specjax.PrefixCache()

    @record
    class Wrapper:
        model: object

        def __getattr__(self, name):
            return getattr(self.model, name)

        def forward(self, cache, block):
            return self.model.forward(cache, block)

    for target, drafter, rule, cause in [
        (Wrapper(model), None, None, "not from models.from_pretrained"),
        (model, Counting(), None, "Counting must be shown the whole prompt"),
        (model, drafters.Lookup(), rules.Rejection(), "drafts decide the tokens"),
    ]:
        with pytest.raises(ValueError, match=cause):
            generate(target, drafter, rule=rule, prefix_cache=cache)
    with pytest.raises(TypeError, match=r"must be a specjax\.PrefixCache"):
        generate(model, None, prefix_cache={})
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda: generate(model, None, prefix_cache=cache))()
