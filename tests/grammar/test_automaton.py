import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Block, Proposal
from specjax._grammar.automaton import Automaton, forcing
from specjax._grammar.constraint import Constraint, bind
from specjax._grammar.jump_forward import SPARE_NODES, jump_forward

VOCAB, EOS = 12, 11
EOS_IDS = np.int32([EOS, -1, -1, -1])
# 1 2 3, then 4 5 6 or 7, then any number of 8 and 9.
FORK = {0: {1: 1}, 1: {2: 2}, 2: {3: 3}, 3: {4: 4, 7: 6}, 4: {5: 5}, 5: {6: 6}, 6: {8: 6, 9: 6}}


def bound(constraint, batch=1, eos=EOS_IDS):
    return jax.device_put(bind(constraint, batch, VOCAB, eos))


def after(constraint, *emitted):
    """Once each request has emitted its list of tokens."""
    for j in range(max(map(len, emitted))):
        tokens = np.int32([[row[j] if j < len(row) else 0] for row in emitted])
        moved = np.array([[j < len(row)] for row in emitted])
        constraint = jax.jit(Constraint.advance)(constraint, constraint.roots, tokens, moved)
    return constraint


def fork(*emitted):
    return after(bound(Automaton.from_transitions(FORK, [6])), emitted)


def allowed(constraint, cursors=None):
    masks = np.asarray(jax.jit(Constraint.allowed)(constraint, cursors or constraint.roots))
    return [np.flatnonzero(mask).tolist() for mask in masks.reshape(-1, VOCAB)]


def test_each_node_follows_its_own_path():
    constraint = fork(1, 2, 3)
    tokens, parents = [[3, 4, 7, 5, 5, EOS, 8, 6, EOS]], [[-1, 0, 0, 1, 2, 2, 5, 4, 3]]
    cursors = jax.jit(Constraint.node_cursors)(constraint, Block.from_tree(tokens, parents, [9]))
    assert allowed(constraint, cursors) == [[4, 7], [5], [8, 9, EOS], [6], [], [], [], [], []]
    assert (cursors.state[0, 4:] < 0).all()


def test_requests_have_their_own_automaton_or_none():
    first, second = (Automaton.from_transitions(t, [1]) for t in (FORK, {0: {9: 1, 3: 0}}))
    constraint = bound([first, None, second, first], 4)
    assert allowed(constraint) == [[1], list(range(VOCAB)), [3, 9], [1]]
    constraint = after(constraint, [1, 2, 3], [5, 5, 5], [3, 9], [])
    assert allowed(constraint) == [[4, 7], list(range(VOCAB)), [EOS], [1]]


@pytest.mark.parametrize("token", [-1, VOCAB, 2**31 - 1])
def test_a_token_outside_the_vocabulary_kills_the_state(token):
    assert allowed(fork(token)) == [[]]


def test_an_eos_id_is_never_text():
    constraint = bound(Automaton.from_transitions(FORK, [6]), eos=np.int32([2, 9]))
    assert constraint.run(constraint.states[:, None])[0, 0, :2].tolist() == [1, -1]
    assert allowed(after(constraint, [1])) == [[]]


def test_similar_automata_share_shapes():
    small, larger = ({i: {i % 9: i + 1} for i in range(n)} for n in (2, 200))
    first, second = (bound(Automaton.from_transitions(t, [2])) for t in (small, larger))
    assert jax.tree.map(jnp.shape, first).__dict__ == jax.tree.map(jnp.shape, second).__dict__


def test_forcing_leaves_only_the_jump_forward_token():
    loose = Automaton.from_transitions({0: {1: 1, 2: 1}, 1: {1: 2, 2: 2}}, [2])
    loose.jump_tokens[0] = 2
    constraint = bound([forcing(loose), loose], 2)
    assert allowed(constraint) == [[2], [1, 2]]
    assert allowed(after(constraint, [2], [2])) == [[1, 2]] * 2
    assert not constraint.forces
    assert bound([forcing(loose), None], 2).forces


ONE = Automaton.from_transitions({0: {1: 1}}, [1])


@pytest.mark.parametrize(
    ("constraint", "eos", "error", "message"),
    [
        (ONE, [-1], ValueError, "needs eos_token_ids"),
        ([ONE, ONE], [EOS], ValueError, "each of 1 prompts, got 2"),
        ("a+", [EOS], TypeError, "specjax.constraints.*got str"),
        ([{}], [EOS], TypeError, r"constraint\[0\].*got dict"),
        (Automaton.from_transitions({0: {40: 1}}, [1]), [EOS], ValueError, "allows token 40"),
    ],
)
def test_bind_refuses(constraint, eos, error, message):
    with pytest.raises(error, match=message):
        bind(constraint, 1, VOCAB, np.int32(eos))


@pytest.mark.parametrize(
    ("transitions", "error", "message"),
    [
        ([(0, 1, 1)], TypeError, "must have the form"),
        ({0: {"a": 1}}, TypeError, r"a token of transitions\[0\]"),
        ({0: {1: -1}}, ValueError, r"transitions\[0\]\[1\] must be from 0"),
        ({20_000: {}}, ValueError, "from 0 to 16383"),
        ({i: {i: i + 1} for i in range(5000)}, ValueError, "limit of 16,777,216"),
    ],
)
def test_bad_transitions_are_refused(transitions, error, message):
    with pytest.raises(error, match=message):
        Automaton.from_transitions(transitions, [1])


@jax.jit
def grafted_block(constraint, proposal):
    block = Block.from_tree(proposal.tokens, proposal.parents, [0], proposal.valid)
    tree = jump_forward(constraint, block, proposal.chances)
    return tree, Block.from_tree(tree.tokens, tree.parents, [0], tree.valid)


def grafted(constraint, tokens, parents, chances=None, nodes=SPARE_NODES):
    def widened(row, dtype):
        return np.array([[*row, *[0] * (nodes - len(row))]], dtype)

    proposal = Proposal(
        widened(tokens, jnp.int32),
        widened(parents, jnp.int32),
        widened([True] * len(tokens), bool),
        chances and widened(chances, jnp.float32),
    )
    tree, block = jax.device_get(grafted_block(constraint, proposal))
    np.testing.assert_array_equal(block.valid, tree.valid)
    count = int(tree.valid.sum())
    fields = tree.tokens, tree.parents, tree.chances
    return [field if field is None else field[0, :count].tolist() for field in fields]


def test_a_bare_root_gets_the_jump_forward_tokens():
    assert grafted(fork(), [0], [-1]) == [[0, 1, 2, 3], [-1, 0, 1, 2], None]


def test_children_are_reused_and_forbidden_drafts_dropped():
    tokens, parents, _ = grafted(fork(), [0, 9, 1, 2, 9, 2], [-1, 0, 0, 1, 2, 2])
    assert (tokens, parents) == ([0, 1, 2, 3], [-1, 0, 1, 2])


def test_a_graft_follows_the_draft_that_it_hangs_from():
    tree = grafted(fork(1, 2, 3), [3, 4, 7, 8], [-1, 0, 0, 2], [1, 0.5, 0.3, 0.1])
    assert tree[:2] == [[3, 4, 5, 6, 7, 8], [-1, 0, 1, 2, 0, 4]]
    assert tree[2] == pytest.approx([1, 0.5, 0.45, 0.405, 0.3, 0.1])


def test_the_last_drafts_give_way():
    tokens, parents, *_ = grafted(fork(1, 2, 3), [3, 4, 7], [-1, 0, 0], nodes=3)
    assert (tokens, parents) == ([3, 4, 5], [-1, 0, 1])


def test_an_unconstrained_tree_is_left_as_it_is():
    tree = [5, 4, EOS, 8, 0], [-1, 0, 0, 1, 1]
    assert grafted(bound([None]), *tree) == [*tree, None]


def test_a_finished_request_gets_no_graft():
    nodes = np.zeros((1, SPARE_NODES), np.int32)
    tree, _ = grafted_block(fork(), Proposal(nodes, nodes, nodes > 0))
    assert not tree.valid.any()
