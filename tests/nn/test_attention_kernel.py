"""The GPU's attention kernel against `xla`, which `test_model_kernels.py` holds to NumPy."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.attention_cases import CASES, assert_same, random_call
from support.dirty import after_nan

from specjax import Block, models

GOLDEN = Path(__file__).parents[1] / "models" / "golden"
pytestmark = pytest.mark.pallas
slow = pytest.mark.pallas(slow=True)


@pytest.mark.parametrize(
    "name", [name if name == "paged ring" else pytest.param(name, marks=slow) for name in CASES]
)
def test_it_gives_what_xla_does_and_a_nan_stays_in_its_node(name):
    case = CASES[name]
    finite = assert_same(case, *random_call(case))
    fits = [start >= 0 and bool(case.window or start < 250) for start in case.starts]
    np.testing.assert_array_equal(finite, np.outer(fits, ~np.isin(range(case.nodes), (2, 3))))


@slow
@pytest.mark.parametrize("page", [-1, 16, 2**31 - 1])
def test_a_missing_page_harms_only_the_request_that_sees_it(page):
    case = CASES["paged"]
    cache, table, qkv, metadata = random_call(case)
    table[0, 5], table[1, 2:] = page, page
    assert assert_same(case, cache, table, qkv, metadata).sum(1).tolist() == [0, 5]


@slow
def test_it_reads_no_page_that_is_not_live():
    """A NaN value spreads from any slot that is read, masked or not."""
    case = CASES["paged"]
    cache, table, qkv, metadata = random_call(case)
    poisoned = cache.copy()
    for page in (*table[0, 6:], *table[1, 2:]):
        poisoned[..., page * case.page_size : (page + 1) * case.page_size, :] = np.nan
    assert assert_same(case, cache, table, qkv, metadata, kernels_cache=poisoned).sum() == 10


@slow
@pytest.mark.parametrize(
    ("name", "page_size", "has_kernel"),
    [("qwen3", None, True), ("qwen3", 8, True), ("mistral", None, False)],  # whose heads are of 6
)
def test_a_built_in_model_verifies_a_tree_after_it_commits_a_path(name, page_size, has_kernel):
    tokens, parents = np.int32([[5, 9, 2, 7, 1]]), np.int32([[-1, 0, 0, 2, 1]])

    def second_logits(model):
        cache = after_nan(model.init_cache(1, 11))
        if page_size:
            cache, _ = model.reserve(cache, jnp.full(1, 11))
        first, second = (Block.from_tree(tokens, parents, np.int32([n])) for n in (0, 3))
        _, cache = model.forward(cache, first)
        cache = model.commit(cache, first, np.int32([[0, 2, 3]]), np.int32([3]))
        return model.forward(cache, second)[0].logits

    def traced(implementation):
        model = models.from_pretrained(
            GOLDEN / name, dtype="bfloat16", implementation=implementation
        )
        model = model.paged(pages=3, page_size=page_size) if page_size else model
        program = jax.jit(second_logits).trace(model)
        return str(program.jaxpr), np.asarray(program.lower().compile()(model))

    (jaxpr, logits), (_, expected) = traced("pallas"), traced("xla")
    assert ("specjax_attention" in jaxpr) == has_kernel
    assert abs(logits - expected).max() < 0.1 * expected.std()
