import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from specjax import models
from specjax._checkpoint.weight_loaders import parts
from specjax._nn.linear import Linear
from specjax._targets import chain

FOLDER = Path(__file__).parents[1] / "models" / "golden" / "llama"


@jax.jit
def logits_of(model):
    block = chain(jnp.array([[1, 5, 9]]), jnp.array([0]), jnp.array([3]))
    return model.forward(model.init_cache(1, 3), block)[0].logits


def formats_of(tree):
    return [part.format for part in parts(tree)[0] if isinstance(part, Linear)]


def test_matrices_of_one_layer_may_differ_in_format(implementation, monkeypatch):
    """The formats are lossless, so any mixture is the same model."""

    def load(*names):
        cycle = itertools.cycle(names)

        def choose(dtype, inputs, implementation, parts):
            return "compressed" if names[1:] and inputs == 64 else next(cycle)

        monkeypatch.setattr("specjax._checkpoint.reader.choose_format", choose)
        return models.from_pretrained(FOLDER, dtype="bfloat16", implementation=implementation)

    base = "panels" if implementation == "ffi" else "plain"
    uniform, mixed = load(base), load(base, "panels")
    assert set(formats_of(uniform)) == {base}
    assert set(formats_of(mixed.layers[0])) == {base, "panels", "compressed"}
    np.testing.assert_allclose(logits_of(mixed), logits_of(uniform), atol=1e-5)

    new = {"model.layers.0.mlp.up_proj.weight": np.ones((64, 32), np.float32)}
    updated = models.with_weights(mixed, new)
    assert formats_of(updated) == formats_of(mixed)
    expected = logits_of(models.with_weights(uniform, new))
    np.testing.assert_allclose(logits_of(updated), expected, atol=1e-5)


def test_the_cache_has_its_own_dtype():
    model = models.from_pretrained(FOLDER, dtype="bfloat16", implementation="ffi")
    assert model.init_cache(1, 3)[0].kv.dtype == jnp.bfloat16
    rounded = logits_of(model)
    model.cache_dtype = np.dtype(np.float32)
    assert (model.dtype, model.init_cache(1, 3)[0].kv.dtype) == (jnp.bfloat16, np.float32)
    assert 0 < abs(logits_of(model) - rounded).max() < 0.1 * rounded.std()
