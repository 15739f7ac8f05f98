from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import ops

VECTORS = np.load(Path(__file__).parents[1] / "sglang" / "vectors" / "eagle_expand.npz")
grow = jax.jit(ops.grow_beam)


@pytest.mark.parametrize("case", ["c04_k4d3n8", "c09_k1d7n8", "c06_k8d5n32", "c19_k2d8n24"])
def test_the_tree_is_sglangs_in_order_of_likelihood(case):
    given = {key.split("/")[-1]: VECTORS[key] for key in VECTORS if key.startswith(case)}
    batch, width = given["first_p"].shape
    beam = ops.start_beam([0] * batch, nodes=int(given["draft_token_num"]), width=width)
    first = (np.repeat(given[name][:, None], width, 1) for name in ("first_index", "first_p"))
    beam = grow(beam, *first)
    for tokens, probs in zip(given["step_index"], given["step_p"], strict=True):
        beam = grow(beam, tokens, probs)
    np.testing.assert_array_equal(np.sort(beam.tokens[:, 1:]), np.sort(given["draft_tokens"]))
    assert (np.diff(beam.chances) <= 0).all()
    assert ops.build_tree(beam.parents).valid.all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_child_that_ties_with_its_parent_comes_after_it(dtype):
    beam = ops.start_beam([9, 9], nodes=3, width=2)
    beam = grow(
        beam, np.full((2, 2, 2), [1, 4]), jnp.array([[[0.6, 0.4]] * 2, [[np.nan] * 2] * 2], dtype)
    )
    for token in (2, 3):
        beam = grow(
            beam, np.full((2, 2, 2), [token, 0]), jnp.full((2, 2, 2), jnp.array([1, 0]), dtype)
        )
    assert beam.tokens[0].tolist() == [9, 1, 2]
    assert beam.parents.tolist() == [[-1, 0, 1], [-1, -1, -1]]
