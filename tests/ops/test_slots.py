import jax
import numpy as np
import pytest
from support import index_cases as cases

from specjax import ops

TABLE = np.arange(12).reshape(2, 6)


def cells(table, rows, start, count, size):
    for b, t in np.ndindex(len(rows), size):
        column = int(start[b]) + t
        if t < count[b] and 0 <= rows[b] < table.shape[0] and 0 <= column < table.shape[1]:
            yield (b, t), (rows[b], column)


def naive_write(table, rows, start, count, slots):
    result = table.copy()
    for entry, cell in cells(table, rows, start, count, slots.shape[1]):
        result[cell] = slots[entry]
    return result


def naive_read(table, rows, start, count, size):
    result = np.full((len(rows), size), -1)
    for entry, cell in cells(table, rows, start, count, size):
        result[entry] = table[cell]
    return result


def naive_accepted(slots, path):
    rows = [dict(enumerate(row)) for row in slots]
    return np.array([[rows[b].get(node, -1) for node in nodes] for b, nodes in enumerate(path)])


def write(table, rows, start, count, slots, **static):
    return ops.write_slots(table, rows, start, slots, count=count, **static)


def read(table, rows, start, count, **static):
    return ops.read_slots(table, rows, start, count=count, **static)


def reads(rng):
    start, count = cases.indices(rng, -2, 9, 2, 8)
    return cases.indices(rng, 0, 99, 3, 9), cases.indices(rng, -1, 4, 8), start, count


def writes(rng):
    return *reads(rng), cases.indices(rng, 100, 999, 8, 4)


def paths(rng):
    return cases.indices(rng, 0, 99, 8, 5), cases.indices(rng, -1, 6, 8, 3)


OPERATIONS = [
    (write, writes, naive_write, {}),
    (read, reads, naive_read, {"size": 4}),
    (ops.accepted_slots, paths, naive_accepted, {}),
]


@pytest.mark.parametrize(("function", "draw", "oracle", "static"), OPERATIONS)
@cases.always_on_kernels
def test_any_indices_give_the_naive_result(function, draw, oracle, static, implementation):
    cases.assert_agree(function, draw, implementation, oracle=oracle, **static)


@pytest.mark.parametrize(("function", "draw", "_", "static"), OPERATIONS)
@cases.on_kernels
def test_vmap_and_x64(function, draw, _, static, implementation):
    cases.assert_maps_with_x64(function, draw, implementation, **static)


@cases.on_kernels
def test_long_ranges_of_many_requests(implementation):
    """Both are more than a GPU's vector of 128 holds, and a few requests share each row."""

    def long_reads(rng):
        start, count = cases.indices(rng, -140, 400, 2, 140)
        count[3:-14] = 0
        return cases.indices(rng, 0, 99, 5, 400), cases.indices(rng, -1, 6, 140), start, count

    def long_writes(rng):
        return *long_reads(rng), cases.indices(rng, 100, 999, 140, 300)

    cases.assert_agree(read, long_reads, implementation, oracle=naive_read, draws=3, size=300)
    cases.assert_agree(write, long_writes, implementation, oracle=naive_write, draws=3)


def test_what_is_written_is_read_back():
    table = ops.write_slots(TABLE, [1, 0], [4, 1], [[20, 21], [22, 23]])
    assert ops.read_slots(table, [0, 1], [0, 3], size=3).tolist() == [[0, 22, 23], [9, 20, 21]]


def test_an_empty_range_may_be_anywhere():
    assert ops.read_slots(TABLE, [-1, 0], [99, 0], size=1, count=[0, 1]).tolist() == [[-1], [0]]


def test_a_donated_table_is_updated_in_place(implementation):
    def update(table, start, rows, slots):
        return ops.write_slots(table, rows, rows + start, slots, implementation=implementation)

    table = jax.ShapeDtypeStruct((64, 4096), np.int32)
    cases.assert_in_place(update, table, np.arange(4), np.zeros((4, 8), int))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.read_slots(TABLE, [2], [0], size=1), "rows must be from 0 to 1, got 2"),
        (lambda: ops.read_slots(TABLE, [0], [5], size=2), "6 columns, got 5:7 for request 0"),
        (lambda: ops.read_slots(TABLE, [0], [0], size=1, count=[2]), "count must be from 0 to 1"),
        (lambda: ops.write_slots(TABLE, [1, 1], [0, 1], [[7, 7]] * 2), "requests 0 and 1 do"),
        (lambda: ops.write_slots(TABLE, [0], [0], [[2**31]]), "slots must be from"),
        (lambda: ops.accepted_slots(TABLE, [[0], [6]]), "path must be from -1 to 5, got 6"),
    ],
)
def test_concrete_bad_values_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
