"""Masks that a caller made on the host, in XGrammar's layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Fixed, Toy, outputs

import specjax
from specjax import Status


def packed(*allowed):
    """One row for each list of ids, with the spare bits past id 39 set."""
    bits = np.array([np.isin(np.arange(64), [*ids, *range(40, 64)]) for ids in allowed])
    return np.packbits(bits, axis=-1, bitorder="little").view(np.int32)


@pytest.mark.parametrize("limits", [{"skips_padding": False}, {"chains_only": True}], ids=str)
def test_each_node_obeys_its_own_row(limits):
    target = Toy.make(vocab_size=40, **limits)
    # Node 1 is invalid, so a chain must be gathered from nodes 0, 2 and 3.
    tokens = jnp.array([[0, -1, 32, 0, -1, -1]] * 2)
    drafter = Fixed(tokens, jnp.array([[-1, 0, 0, 2, 0, 0]] * 2), valid=tokens >= 0)
    state = specjax.init(target, drafter, [[1], [1]], max_new_tokens=9, bitmask=packed([31], [31]))
    proposal = drafter.propose(None, None)[1]
    rows = [[32], [5], [0], [39], [5], [5]]
    bitmask = np.stack([packed(*rows), packed(*rows[:2], [], *rows[3:])])
    state, _ = jax.jit(specjax.verify)(target, drafter, state, proposal, bitmask=bitmask)
    assert outputs(state.result()) == [[31, 32, 0, 39], [31, 32]]
    assert state.status.tolist() == [Status.RUNNING, Status.DEAD_END]
    with pytest.raises(ValueError, match=r"bitmask must have shape \[B=2, N=6, W=2\]"):
        specjax.verify(target, drafter, state, proposal, bitmask=bitmask[..., :1])
