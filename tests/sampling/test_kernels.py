"""The Pallas kernels for top-k and the draw. `tests/gpu` runs larger cases as PTX."""

import pytest
from support import draw_cases

pytestmark = pytest.mark.pallas
slow = pytest.mark.pallas(slow=True)


@pytest.mark.parametrize(("vocab", "k"), [(130, 4), pytest.param(4501, 20, marks=slow)])
def test_top_k(vocab, k):
    draw_cases.assert_top_k_is_a_stable_sort(vocab, k)


@pytest.mark.parametrize(
    ("vocab", "requests", "rows"),
    [(130, 4, 3), pytest.param(50, 10, 3, marks=slow), pytest.param(4501, 10, 2, marks=slow)],
)
def test_draw(vocab, requests, rows):
    draw_cases.assert_draws_as_sorting_and_xla_do(vocab, requests, rows)


@slow
@pytest.mark.parametrize("vocab", [50, 130])
def test_a_round_with_every_logits_processor(vocab):
    draw_cases.assert_rounds_process_logits_as_xla_does(vocab, 5)
