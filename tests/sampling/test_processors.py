from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.distributions import assert_follows
from support.toys import Bigram

import specjax
from specjax import Output, Sampling
from specjax._sampling.noise import parse_noise
from specjax._util.records import record

pytestmark = pytest.mark.thorough


@record
class Given(Bigram):
    """Each request always gets its own row of the table."""

    def forward(self, cache, block):
        return Output(self.table[:, None].repeat(block.tokens.shape[1], 1)), cache

    @property
    def vocab_size(self):
        return self.table.shape[1]


def test_processors_agree_with_transformers_and_the_draw_with_them():
    golden = dict(np.load(Path(__file__).with_name("processors.npz")))
    logits, prompts, eos, probs = (golden.pop(x) for x in ("logits", "prompts", "eos", "probs"))
    sampling, (batch, vocab) = Sampling(**golden), logits.shape
    for seed in range(10):
        key = jax.random.key(seed)
        result = specjax.init(
            Given(logits),
            None,
            prompts,
            max_new_tokens=1,
            eos_token_ids=eos,
            sampling=sampling,
            key=key,
            logprobs=vocab,
            processed_logprobs=True,
        ).result()
        ours = np.zeros((batch, vocab + 1))  # the last column takes the -1s
        np.put_along_axis(
            ours, np.asarray(result.top_tokens[:, 0]), np.exp(result.top_logprobs[:, 0]), 1
        )
        ours = ours[:, :-1]
        np.testing.assert_array_equal(ours > 0, probs > 0)
        np.testing.assert_allclose(ours, probs, atol=1e-6)

        # The draw takes short cuts; this one does not.
        noise = parse_noise(sampling, key, batch, vocab)
        gumbel = noise.gumbel(jnp.full((batch, 1), 30), jnp.arange(vocab)[None, None])[:, 0]
        np.testing.assert_array_equal(result.tokens[:, 0], (jnp.log(probs) + gumbel).argmax(1))


def test_ties_favour_lower_ids():
    sampling = Sampling(1.0, top_k=[3, 100, 0, 0], top_p=[1, 1, 0.0125, 0.5025])
    options = {"sampling": sampling, "key": jax.random.key(0), "processed_logprobs": True}
    result = specjax.generate(
        Given(np.zeros((4, 200))), None, [[0]] * 4, max_new_tokens=100, logprobs=0, **options
    )
    kept = np.array([3, 100, 3, 101])
    np.testing.assert_allclose(np.exp(-result.logprobs[:, 0]), kept, rtol=1e-5)
    assert (result.tokens.max(1) < kept).all()
    assert (result.tokens.max(1) >= 0.6 * kept).all()


@pytest.mark.long
def test_a_million_draws_from_bfloat16_logits():
    logits = jnp.array([3.1, 2.9, 0.3, -1.7, -6.2, 1.01], jnp.bfloat16)
    result = specjax.generate(
        Bigram(jnp.tile(logits, (6, 1))),
        None,
        np.zeros((8000, 1), int),
        max_new_tokens=126,
        sampling=Sampling(0.7),
        key=jax.random.key(0),
    )
    weights = np.exp(np.asarray(logits, np.float64) / 0.7)
    probs, tokens = weights / weights.sum(), np.asarray(result.tokens)
    assert_follows(tokens.reshape(-1, 1), probs)
    # Neither neighbouring positions nor neighbouring requests share noise.
    assert_follows(tokens.reshape(-1, 2), np.outer(probs, probs))
    assert_follows(tokens.T.reshape(-1, 2), np.outer(probs, probs))
