"""`kv_cache_dtype="int8"`: a little other logits, and still the tokens of plain decoding."""

from pathlib import Path

import jax
import numpy as np
import pytest
from support.toys import BUSHY, Scripted, outputs

import specjax
from specjax import models
from specjax._targets import chain

GOLDEN = Path(__file__).parent / "golden"


def load(name, **options):
    return models.from_pretrained(GOLDEN / name, dtype="float32", **options)


@jax.jit
def logprobs_and_cache(model, tokens):
    block = chain(tokens[None], np.zeros(1, np.int32), np.full(1, len(tokens), np.int32))
    output, cache = model.forward(model.init_cache(1, len(tokens)), block)
    return jax.nn.log_softmax(output.logits[0]), cache


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_the_cache_is_smaller_and_the_logits_are_close(implementation):
    tokens = np.arange(40, dtype=np.int32)
    (p, exact), (q, small) = (
        logprobs_and_cache(load("smollm3", implementation=implementation, **options), tokens)
        for options in ({}, {"kv_cache_dtype": "int8"})
    )
    assert 0 < abs(p - q).max() < 0.5
    assert (np.exp(p) * (p - q)).sum(1).mean() < 0.005
    floats, entries = (jax.tree.leaves(cache)[0] for cache in (exact, small))
    assert entries.nbytes == floats.size + 4 * floats[..., 0].size  # a byte each, and the scales


@pytest.mark.long
@pytest.mark.parametrize(("name", "paged"), [("gemma3", True), ("smollm3", False)])
def test_speculation_gives_plain_decodings_tokens_and_logprobs(name, paged):
    model, prompts = load(name, kv_cache_dtype="int8"), [[3, 1, 4] * 9, [3, 1, 4] * 8 + [2]]
    options = {"max_new_tokens": 200, "eos_token_ids": (), "logprobs": 0}
    options["sampling"] = specjax.Sampling(frequency_penalty=1.0)
    plain = specjax.generate(model, None, prompts, **options)
    texts = [prompt + new for prompt, new in zip(prompts, outputs(plain), strict=True)]
    drafter = Scripted.knowing(texts, 0.3, vocab_size=model.vocab_size, capacity=256, parents=BUSHY)
    target = model.paged(pages=200, page_size=3) if paged else model
    result = specjax.generate(target, drafter, prompts, **options, adaptive=False)
    assert outputs(result) == outputs(plain)
    jax.tree.map(np.testing.assert_array_equal, result.logprobs, plain.logprobs)
    assert ((result.rounds > 40) & (result.rounds < 150)).all()


@pytest.mark.long
def test_a_cached_prefix_gives_the_same_bits():
    model, cache = load("smollm3", kv_cache_dtype="int8"), specjax.PrefixCache()
    options = {"max_new_tokens": 5, "eos_token_ids": (), "logprobs": 0, "prefix_cache": cache}
    target, prompts = model.paged(pages=20, page_size=4), [[3, 1, 4] * 9]
    first, again = (specjax.generate(target, None, prompts, **options) for _ in range(2))
    assert again.cached_tokens[0] >= 24
    jax.tree.map(np.testing.assert_array_equal, again.logprobs, first.logprobs)


def test_a_gradient_is_refused_and_not_silently_zero():
    model = load("smollm3", implementation="xla", kv_cache_dtype="int8")
    with pytest.raises(TypeError, match="kv_cache_dtype"):
        jax.grad(lambda model: logprobs_and_cache(model, np.int32([1, 2]))[0].sum())(model)


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "int8", "implementation": "pallas"}]
)
def test_what_is_not_implemented_is_refused(options):
    with pytest.raises(ValueError, match="kv_cache_dtype"):
        load("smollm3", **options)
