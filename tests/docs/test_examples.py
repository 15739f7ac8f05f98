"""Runs each page's Python blocks in order, in one namespace, as a reader would paste them."""

import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from specjax import Status, drafters, testing
from specjax._backends.gpu.support import OLDEST_JAX

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```(?:python3?|py)\n(.*?)^\1```$", re.M | re.S)
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]
GRAMMARS = "docs/constraints.md"  # has a test of its own, which calls what the page only defines
# All that is changed in an example, to suit the stand-ins.
SMALLER = {"np.ones(960,": "np.ones(32,", "seconds=600": "steps=1, length=16"}


def run(path, monkeypatch):
    text, module = path.read_text(), types.ModuleType(path.stem)
    # Dataclasses and Flax look a class's module up by name.
    monkeypatch.setitem(sys.modules, f"page_{path.stem}", module)
    module.__name__ = f"page_{path.stem}"
    for block in BLOCK.finditer(text):
        source = re.sub(f"(?m)^{block[1]}", "", block[2])
        for real, smaller in SMALLER.items():
            source = source.replace(real, smaller)
        # Blank lines make a traceback give the page's own line.
        source = "\n" * text.count("\n", 0, block.start(2)) + source
        exec(compile(source, path, "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", [page for page in PAGES if page != GRAMMARS])
def test_examples(page, offline, monkeypatch):
    if "interpret_pallas()" in (ROOT / page).read_text() and jax.__version_info__ < OLDEST_JAX:
        pytest.skip("this jax is too old for Pallas kernels")
    run(ROOT / page, monkeypatch)


def test_a_wrong_example_fails_at_its_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n- So:\n  ```python\n  assert x == 2\n  ```\n")
    with pytest.raises(AssertionError) as failure:
        run(page, monkeypatch)
    assert failure.traceback[-1].lineno + 1 == 7


class Spelling:
    """Has the methods of XGrammar's matcher, which needs PyTorch, and allows one text."""

    def __init__(self, text):
        self.text, self.length = text, 0

    def fill_next_token_bitmask(self, bitmask, row):
        bitmask[row] = 1 << self.text[self.length]

    def accept_token(self, token):
        assert token == self.text[self.length]
        self.length += 1
        return True

    def rollback(self, count):
        self.length -= count

    def is_terminated(self):
        return self.length == len(self.text)


def test_examples_of_constraints_and_their_loop_for_grammars(offline, monkeypatch):
    page = run(ROOT / GRAMMARS, monkeypatch)
    target = testing.ToyTarget.make(23, skips_padding=True)
    texts = np.arange(140).reshape(2, 70) % [[5], [7]]
    matchers = [Spelling(text.tolist()) for text in texts]
    result = page.generate_with_grammar(target, drafters.Lookup(4), [[1], [2]], matchers, 23)
    np.testing.assert_array_equal(result.tokens, texts[:, :64])
    assert (result.status == Status.LENGTH).all() and (result.accepted > 0).all()
