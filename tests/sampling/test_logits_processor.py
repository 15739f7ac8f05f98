"""A user's logits processor sees at every node what it would see in plain decoding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Request, Sampling, Status, drafters, testing
from specjax._util.records import record

VOCAB, PROMPTS, COUNT = 7, [[1, 2, 3], [4], [2, 2, 5, 1, 0]], 24
TOY = testing.ToyTarget.make(VOCAB)


@record
class Scramble:
    """Adds a bias that depends on every token, on their order and on both lengths."""

    table: jax.Array

    def __call__(self, logits, history):
        code = (history.tokens + 1) @ jnp.arange(len(history.tokens)) + history.length
        return logits + self.table[(code + history.prompt_length + history.last(2)[0]) % 11]

    def by_hand(self, text, prompt_length):
        code = sum((token + 1) * i for i, token in enumerate(text)) + len(text)
        return self.table[(code + prompt_length + [-1, *text][-2]) % 11]


SCRAMBLE = Scramble(np.random.default_rng(0).random((11, VOCAB)).argsort().astype(np.float32) * 100)


@functools.cache
def oracle(row):
    """The bias is so large that it alone decides."""
    text = list(PROMPTS[row])
    for _ in range(COUNT):
        text.append(int(SCRAMBLE.by_hand(text, len(PROMPTS[row])).argmax()))
    return text[len(PROMPTS[row]) :]


def generate(processor, drafter=None, **options):
    options = {"max_new_tokens": COUNT, "capacity": 32, "logits_processor": processor} | options
    return specjax.generate(TOY, drafter, PROMPTS, **options)


@pytest.mark.parametrize(
    "implementation", ["ffi", pytest.param("xla", marks=[pytest.mark.long, pytest.mark.thorough])]
)
def test_trees_give_the_tokens_of_a_loop_in_numpy(implementation):
    result = generate(SCRAMBLE, drafters.Recycle(8), adaptive=False, implementation=implementation)
    assert result.tokens.tolist() == [oracle(row) for row in range(3)]
    assert result.accepted_by_depth[:, 1].sum() > 0


@pytest.mark.long
@pytest.mark.thorough
def test_it_serves_sampled_requests_and_its_processed_logprobs():
    requests = [Request(p, COUNT, sampling=Sampling(0.1), key=jax.random.key(0)) for p in PROMPTS]
    options = {"logits_processor": SCRAMBLE, "logprobs": 0, "processed_logprobs": True}
    for done in specjax.generate_many(
        TOY, drafters.Lookup(4), requests, rows=2, capacity=32, **options
    ):
        assert done.tokens == oracle(done.id)
        np.testing.assert_allclose(done.logprobs, 0, atol=1e-3)


def test_a_function_that_bans_every_token_ends_only_its_request():
    result = generate(lambda logits, history: jnp.where(history.length == 2, -jnp.inf, logits))
    assert result.status.tolist() == [Status.LENGTH, Status.DEAD_END, Status.LENGTH]


class Mutable:
    def __init__(self):
        self.bias = 1.0

    def __call__(self, logits, history):
        return logits + self.bias


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (Mutable(), "Mutable is neither"),
        ([abs], "must be a function of"),
        (Scramble, "must be a function of"),
        (Scramble("table"), r"logits_processor\.table must be an array"),
        (lambda logits, history: logits[:3], r"must return logits \[V=7\], got \[3\]"),
        (lambda logits, history: None, "got NoneType"),
        (lambda logits, history: logits > 0, "must return floats"),
    ],
)
def test_a_bad_processor_is_named(processor, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(processor)
