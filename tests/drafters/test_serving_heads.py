"""A stale cache or anchor leaves the text right, so this compares what the heads draft.

The target is a Qwen3.5, so its recurrent state changes hands together with them.
"""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.serving_checks import serve
from support.toys import BUSHY, ByPrompt

from specjax import Request, Sampling, drafters, models
from specjax._util.records import record

pytestmark = [pytest.mark.long, pytest.mark.thorough]

GOLDEN = Path(__file__).parent / "golden"
VOCAB, CAPACITY, DRAFTS = 40, 256, 6
SIZES = [(140, 100), (1, 220), (9, 3), (30, 200), (2, 60), (70, 150), (5, 1), (17, 90)]
RANDOM = np.random.default_rng(0)
PROMPTS = [[i, *RANDOM.integers(VOCAB, size=n - 1).tolist()] for i, (n, _) in enumerate(SIZES)]
BUDGETS, TEMPERATURES = [budget for _, budget in SIZES], [0.0, 1.0] * 4


class Notes(NamedTuple):
    heads: Any
    memory: jax.Array  # [requests, CAPACITY, heads, DRAFTS, 2]: tokens and chances, by length


@record
class Witness:
    """Notes what each head drafts, and proposes a script, so that deep paths are committed."""

    heads: drafters.Merge
    script: ByPrompt

    nodes, depth, reads_prompt_logits = len(BUSHY), 3, False

    @property
    def taps(self):
        return self.heads.taps

    def init(self, setup):
        shape = len(PROMPTS), CAPACITY, len(self.heads.drafters), DRAFTS, 2
        return Notes(self.heads.init(setup), jnp.full(shape, jnp.nan))

    def reset(self, state, rows):
        return state._replace(heads=self.heads.reset(state.heads, rows))

    def observe(self, state, seen):
        return state._replace(heads=self.heads.observe(state.heads, seen))

    def propose(self, state, context):
        pairs = zip(self.heads.drafters, state.heads.parts, strict=True)
        parts, trees = zip(*(head.propose(part, context) for head, part in pairs), strict=True)
        drafts = jnp.stack([jnp.stack([t.tokens, t.chances], 2)[:, 1:] for t in trees], 1)
        request = jnp.where(context.wanted, context.text[:, 0], len(PROMPTS))
        memory = state.memory.at[request, context.lengths].set(drafts, mode="drop")
        notes = Notes(dataclasses.replace(state.heads, parts=parts), memory)
        return notes, self.script.propose(None, context)[1]


def load():
    target, llama = (models.from_pretrained(GOLDEN / name) for name in ("qwen3_5", "llama"))
    tree = {"width": 2, "depth": 3, "nodes": 1 + DRAFTS}
    return target, drafters.Merge(
        drafters.from_pretrained(GOLDEN / "qwen3_5", target, **tree),
        drafters.from_pretrained(GOLDEN / "specforge", target, taps=[0, 1, 2], **tree),
        # One of its layers has a window. It was made for more layers than this target has.
        drafters.from_pretrained(GOLDEN / "dflash_options", llama, taps=[0, 1, 2], **tree),
    )


def request(i):
    sampling = Sampling(TEMPERATURES[i], frequency_penalty=0.5)
    key = jax.random.fold_in(jax.random.key(0), i)[None]
    return Request(PROMPTS[i], BUDGETS[i], sampling=sampling, key=key)


def test_heads_draft_the_same_whatever_was_accepted_and_whoever_had_the_row():
    (target, heads), requests = load(), [request(i) for i in range(len(PROMPTS))]
    options = {"rows": 3, "capacity": CAPACITY, "adaptive": False}

    # Each request alone with a dense cache, a token a round.
    silent = Witness(heads, ByPrompt(jnp.full((len(PROMPTS), CAPACITY), -1, jnp.int32), BUSHY))
    alone = [serve(target, silent, [one], **options) for one in requests]
    plain = [each.completions[0].tokens for each in alone]
    expected = np.stack([np.asarray(each.memory)[i] for i, each in enumerate(alone)])

    texts = [prompt + output for prompt, output in zip(PROMPTS, plain, strict=True)]
    script = ByPrompt.knowing(texts, 0.3, vocab_size=VOCAB, capacity=CAPACITY, parents=BUSHY)
    paged = target.paged(pages=90, page_size=3)
    ended, set_aside, memory = serve(paged, Witness(heads, script), requests, **options)
    assert set_aside
    assert [completion.tokens for completion in ended] == plain
    noted = ~np.isnan(memory).all((2, 3, 4))
    assert 200 < noted.sum() < sum(BUDGETS) / 2
    np.testing.assert_allclose(np.asarray(memory)[noted], expected[noted], rtol=1e-4)
