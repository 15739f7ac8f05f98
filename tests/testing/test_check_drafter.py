"""`check_drafter` and the assertions."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Stateless, counting

import specjax
from specjax import Proposal, Status, drafters
from specjax._util.records import record
from specjax.testing import assert_same_output, assert_valid_tree, check_drafter


@record
class Counter(Stateless):
    """Its faults are data, so all of them share one program."""

    offset: int = 0
    parents: tuple = (-1, 0, 1, 1)
    wanted: bool = True
    chance: float = 0.5
    modulus: int = 12
    nodes, depth = 4, 2

    def propose(self, state, context):
        tokens = (context.last(1) + self.offset + np.array([[0, 1, 2, 3]])) % self.modulus
        fields = (jnp.array(x) for x in (self.parents, self.wanted, self.chance))
        return None, Proposal(tokens, *(jnp.broadcast_to(x, tokens.shape) for x in fields))


@pytest.mark.parametrize("drafter", [Counter(), drafters.Lookup(3)], ids=["own", "Lookup"])
def test_a_valid_drafter_passes(drafter):
    check_drafter(drafter)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"offset": 1}, "always the token after next"),
        ({"parents": (0, 1, 2, 3)}, "node 1 of request 0 .* parent must be from 0 to 0, got 1"),
        ({"parents": (-1, 0, 1, 2)}, "node 3 of request 0 is deeper than the depth .* 2"),
        ({"wanted": False}, "drafted nothing"),
        ({"chance": float("nan")}, "has the chance nan"),
        ({"modulus": 99}, "its token, 12, is not in the vocabulary"),
    ],
)
def test_a_fault_that_a_round_hides_is_named(fault, message):
    with pytest.raises(AssertionError, match=f"^Counter is faulty: .*{message}"):
        check_drafter(Counter(**fault))


def test_a_fault_of_the_interface_is_named():
    @record
    class Growing(Counter):
        unlike_counter: int = 0  # or `jit` may take one for the other

        def observe(self, state, seen):
            return seen.count

    with pytest.raises(AssertionError, match=r"state was None, but observe returned int32\[2\]"):
        check_drafter(Growing())
    with pytest.raises(AssertionError, match="lacks propose"):
        check_drafter(Stateless())


def test_a_valid_tree_has_no_orphan_and_may_have_wild_padding():
    def tree(*valid):
        return Proposal(np.array([[-1, 2, 3, -9]]), np.array([[7, 0, 1, 99]]), np.array([valid]))

    assert_valid_tree(tree(False, True, True, False), vocab_size=4)
    with pytest.raises(AssertionError, match=r"node 2 of request 0 .* its parent, node 1, is not"):
        assert_valid_tree(tree(True, False, True, False))


def test_same_output_names_the_first_difference():
    result = specjax.generate(counting(), None, [[3], [7]], max_new_tokens=[3, 1])
    assert_same_output(result, [[4, 5, 6], [8]])
    assert_same_output(result, result.tokens)
    ended = dataclasses.replace(result, status=np.array([Status.LENGTH, Status.EOS]))
    for other, message in [
        ([[4, 5, 7], [9]], "request 0 differs after 2 tokens: expected 7, got 6"),
        ([[4, 5, 6], [8, 9]], "request 1 differs after 1 tokens: expected 9, got the end"),
        ([[4, 5, 6]], "expected 1 requests, got 2"),
        (ended, "request 1 differs in status: expected EOS, got LENGTH"),
    ]:
        with pytest.raises(AssertionError, match=message):
            assert_same_output(result, other)
