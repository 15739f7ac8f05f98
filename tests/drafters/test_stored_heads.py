"""The heads in fitted_version_1/ stand for those that people have fitted. Never regenerate them.

`fit_head` wrote them for golden/llama, and drafts.json holds what they drafted then.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from specjax import Context, Output, Pass, Setup, drafters, models
from specjax._targets import chain

pytestmark = pytest.mark.thorough

STORED = Path(__file__).with_name("fitted_version_1")
BATCH, LENGTH, VOCAB, HIDDEN = 8, 4, 40, 16


@pytest.fixture(scope="module")
def target():
    return models.from_pretrained(Path(__file__).parent / "golden" / "llama")


@jax.jit
def drafts(head):
    """After a prompt whose tokens and hidden states are arbitrary but fixed."""
    text = np.arange(BATCH * (LENGTH + 1), dtype=np.int32).reshape(BATCH, -1) * 7 % VOCAB
    shape = BATCH, LENGTH, len(head.taps), HIDDEN
    features = np.sin(np.arange(np.prod(shape)) ** 2).astype(np.float32).reshape(shape)
    count = np.full(BATCH, LENGTH, np.int32)
    block = chain(text[:, :-1], count * 0, count)
    seen = Pass(block, Output(None, features), block.depths, count, text[:, 1:], text, prompt=True)
    state = head.observe(head.init(Setup(BATCH, 16, VOCAB, LENGTH, None)), seen)
    return head.propose(state, Context(text, count + 1, count > 0))[1].tokens


@pytest.mark.parametrize("kind", ["Eagle3", "Mtp", "DFlash"])
def test_a_fitted_head_drafts_what_it_did(kind, target):
    head = drafters.from_pretrained(STORED / kind, target, width=1, depth=2)
    assert type(head) is getattr(drafters, kind)
    then = json.loads((STORED / "drafts.json").read_text())[kind]
    assert {"taps": list(head.taps), "tokens": drafts(head).tolist()} == then
