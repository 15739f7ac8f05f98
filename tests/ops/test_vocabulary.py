import jax
import numpy as np
import pytest

from specjax.ops import direct_map, map_tokens, offset_map


def test_offsets_are_added_to_the_draft_id():
    direct = direct_map([0, 2, 5], 8)
    assert direct.tolist() == [0, 3, 7]
    assert offset_map(direct, 8).tolist() == [0, 2, 5]
    assert map_tokens(1, direct) == 3
    assert direct_map([4, -1], 8).tolist() == [4, 0]


def test_a_draft_id_outside_the_map_does_not_wrap():
    tokens = np.array([[2, -1], [3, 2**32 + 1]])
    assert map_tokens(tokens, [0, 3, 7]).tolist() == [[7, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("convert", "table", "got"),
    [
        (direct_map, [0, 2, 6], 8),
        (direct_map, [0, 0, -3], -1),
        (direct_map, [0, 0, 2**31 - 1], 2**31 + 1),
        (direct_map, [0, 0, 2**32], 2**32 + 2),
        (offset_map, [0, 3, 8], 8),
        (offset_map, [0, 3, -1], -1),
    ],
)
def test_an_entry_outside_the_vocabulary_is_refused(convert, table, got):
    with pytest.raises(ValueError, match=f"target's 8 ids, got {got} for draft id 2"):
        convert(table, 8)


def test_a_traced_entry_outside_the_vocabulary_maps_to_no_token():
    round_trip = jax.jit(lambda direct: direct_map(offset_map(direct, 8), 8))
    assert round_trip(np.array([5, 8, -4, 2**31 - 1, 0])).tolist() == [5, -1, -1, -1, 0]
