import numpy as np
import pytest
from support import index_cases as cases

from specjax import ops


def naive_tree(parents, valid):
    batch, nodes = parents.shape
    tree = ops.Tree(
        np.full_like(parents, -1),
        np.zeros_like(valid),
        np.zeros_like(parents),
        np.full_like(parents, -1),
        np.full_like(parents, -1),
        np.tile(np.eye(nodes, dtype=bool), (batch, 1, 1)),
    )
    for b in np.flatnonzero(valid[:, 0]):
        stack = [[0]]
        while stack:
            path = stack.pop()
            node = path[-1]
            children = [c for c in range(node + 1, nodes) if parents[b, c] == node and valid[b, c]]
            tree.valid[b, node] = tree.visible[b, node, path] = True
            tree.depths[b, node] = len(path) - 1
            tree.parents[b, children] = node
            tree.first_child[b, node] = (*children, -1)[0]
            tree.next_sibling[b, children[:-1]] = children[1:]
            stack += [[*path, child] for child in children]
    return tree


def naive_parents(visible):
    last = [[max(np.flatnonzero(row[:v]), default=-1) for v, row in enumerate(m)] for m in visible]
    return np.array(last)


def trees(rng, batch=6, nodes=19):
    return cases.parents(rng, batch, nodes), rng.random((batch, nodes)) < 0.9


def masks(rng):
    return (rng.random((6, 19, 19)) < 0.2,)


@cases.on_all
def test_a_node_is_dropped_with_its_subtree(implementation):
    # Node 4 points forwards, node 5 hangs from it, and node 6 is its own parent.
    tree = ops.build_tree([[9, 0, 0, 2, 5, 4, 6]], implementation=implementation)
    assert cases.as_lists(tree[:5]) == (
        [[-1, 0, 0, 2, -1, -1, -1]],
        [[True, True, True, True, False, False, False]],
        [[0, 1, 1, 2, 0, 0, 0]],
        [[1, -1, 3, -1, -1, -1, -1]],
        [[-1, 2, -1, -1, -1, -1, -1]],
    )
    seen = [np.flatnonzero(row).tolist() for row in tree.visible[0]]
    assert seen == [[0], [0, 1], [0, 2], [0, 2, 3], [4], [5], [6]]


@cases.always_on_kernels
def test_any_parents_give_the_naive_tree(implementation):
    cases.assert_agree(ops.build_tree, trees, implementation, oracle=naive_tree)


@pytest.mark.parametrize("nodes", [1, 130])
@cases.on_kernels
def test_one_node_and_more_than_a_vector_holds(nodes, implementation):
    cases.assert_agree(
        ops.build_tree, lambda rng: trees(rng, 2, nodes), implementation, oracle=naive_tree, draws=9
    )


@cases.always_on_kernels
def test_any_mask_gives_the_naive_parents(implementation):
    cases.assert_agree(ops.parents_from_mask, masks, implementation, oracle=naive_parents)


@cases.on_all
def test_the_longest_chain_and_back(implementation, pytestconfig):
    if implementation == "pallas" and pytestconfig.getoption("pallas") == "ptx":
        pytest.skip("half a million steps up the chain are too many to emulate")

    def there_and_back(parents):
        tree = ops.build_tree(parents, implementation=implementation)
        return tree.depths, ops.parents_from_mask(tree.visible, implementation=implementation)

    depths = np.arange(1024)[None]
    cases.assert_equal(cases.traced(there_and_back)(depths - 1), (depths, depths - 1))


@cases.on_kernels
def test_vmap_and_x64(implementation):
    cases.assert_maps_with_x64(ops.build_tree, trees, implementation)
    cases.assert_maps_with_x64(ops.parents_from_mask, masks, implementation)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.build_tree([-1, 0]), ValueError, r"parents must have shape \[B, N\]"),
        (lambda: ops.build_tree([[0.0]]), TypeError, "parents must hold integers"),
        (lambda: ops.build_tree([[]]), ValueError, "from 1 to 1024 nodes, got 0"),
        (lambda: ops.build_tree([[0] * 1025]), ValueError, "from 1 to 1024 nodes, got 1025"),
        (lambda: ops.build_tree([[0]], [[1]]), TypeError, "valid must hold booleans"),
        (lambda: ops.build_tree([[0]], implementation="c"), ValueError, "implementation must"),
        (lambda: ops.parents_from_mask([[[True, True]]]), ValueError, "visible must have shape"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
