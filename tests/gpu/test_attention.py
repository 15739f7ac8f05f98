"""What attention reads and copies in the step of a model of real width."""

import jax
import pytest
from gpu import real_width
from gpu.test_step import only_on


def one_layers_keys(state):
    """Of a dense cache, or of a pool that has a page for every slot."""
    array = jax.tree.leaves(state.cache)[0]
    return jax.ShapeDtypeStruct((len(array), *array.shape[3:]), array.dtype)


# The scores of 16 nodes would be mistaken for keys, having as many entries.
@pytest.mark.parametrize(
    "nodes", [pytest.param(1, marks=only_on("8.0")), pytest.param(12, marks=only_on("9.0"))]
)
def test_xla_copies_no_layers_keys_or_values_from_a_dense_cache(nodes):
    model = real_width.model_of("Llama-3.2-1B", "xla", layers=2)
    program, state = real_width.compile_step(model, 16, nodes)
    assert not program.hlo.copies(one_layers_keys(state))
