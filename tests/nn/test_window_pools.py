"""Serving on the built-in allocator. Gemma 3 has two pools: for whole layers, and for rings."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import stateful
from support.serving_cases import ROWS, row_of
from support.serving_checks import SETTINGS, Pool, Serving, serve
from support.toys import BUSHY, ByPrompt

import specjax
from specjax import Request, Sampling, models
from specjax._nn.block_table import is_free

pytestmark = pytest.mark.thorough

# A ring wraps around after 133 slots. The pool holds the longest request and little more.
CAPACITY, PAGES, PAGE_SIZE, VOCAB = 400, 140, 3, 48
SIZES = [(150, 60), (1, 300), (8, 0), (290, 110), (130, 9), (37, 200), (230, 30), (200, 2)]
RANDOM = np.random.default_rng(0)
PROMPTS = [[i, *RANDOM.integers(VOCAB, size=n - 1).tolist()] for i, (n, _) in enumerate(SIZES)]
BUDGETS = [budget for _, budget in SIZES]
# Left without a frequency penalty, a tiny model soon repeats one token.
OPTIONS = {"eos_token_ids": (), "sampling": Sampling(frequency_penalty=1.0)}
REQUESTS = [Request(*both, **OPTIONS) for both in zip(PROMPTS, BUDGETS, strict=True)]
ROW_OPTIONS = {"capacity": CAPACITY, "logprobs": 1, "adaptive": False}


@functools.cache
def gemma():
    """Paged; a drafter that is often right; and each request's plain decoding on a dense cache."""
    dense = models.from_pretrained(Path(__file__).parents[1] / "models/golden/gemma3")
    plain = specjax.generate(dense, None, PROMPTS, max_new_tokens=BUDGETS, logprobs=1, **OPTIONS)
    expected = [row_of(plain, row) for row in range(len(PROMPTS))]
    texts = [prompt + each.tokens for prompt, each in zip(PROMPTS, expected, strict=True)]
    drafter = ByPrompt.knowing(texts, 0.3, vocab_size=VOCAB, parents=BUSHY)
    return dense.paged(pages=PAGES, page_size=PAGE_SIZE), drafter, expected


class OnGemma(Serving):
    most_rounds = 40

    @stateful.initialize()
    def begin(self):
        self.target, self.drafter, self.expected = gemma()
        self.state = specjax.init_rows(self.target, self.drafter, ROWS, **ROW_OPTIONS)

    def pools(self):
        assert [part.pages for part in self.state.cache] == [135, PAGES]
        for part in self.state.cache:
            table = np.array(part.table)
            owned = table[table >= 0]
            assert len(set(owned)) == len(owned)
            assert free_pages(part.table, part.pages) + len(owned) == part.pages
            yield Pool((table >= 0).sum(1), PAGE_SIZE, table.shape[1])

    def request(self, seed):
        return REQUESTS[seed % len(REQUESTS)]

    def alone(self, seed):
        return self.expected[seed % len(REQUESTS)]


def free_pages(table, pages):
    return np.array(jax.jit(is_free, static_argnums=1)(table, pages)).sum()


TestOnGemma = pytest.mark.long(OnGemma.TestCase)
TestOnGemma.settings = SETTINGS


@pytest.mark.long
def test_window_layers_run_paged_and_continuously_batched():
    target, drafter, expected = gemma()
    ended, set_aside, _ = serve(target, drafter, REQUESTS * 2, rows=ROWS, **ROW_OPTIONS)
    assert set_aside
    got = [(each.tokens, each.logprobs.tolist()) for each in ended]
    assert got == [(each.tokens, each.logprobs) for each in expected] * 2
    assert 200 < sum(each.rounds for each in ended) < sum(BUDGETS)  # over 2 tokens a round
