"""tunix's own modules with tiny random weights. Importing this skips a test without tunix."""

import importlib
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

if (SPEC := importlib.util.find_spec("tunix")) is None:
    pytest.skip("needs google-tunix", allow_module_level=True)
# The package's root imports a training stack, so it is entered without being run.
sys.modules.setdefault("tunix", importlib.util.module_from_spec(SPEC))

SIZES = {
    "num_layers": 2,
    "vocab_size": 19,
    "embed_dim": 16,
    "hidden_dim": 24,
    "num_heads": 4,
    "head_dim": 8,
    "num_kv_heads": 2,
    "rope_theta": 10_000,
    "norm_eps": 1e-6,
}


def randomize(model, seed=0, dtype=np.float32):
    rng, state = np.random.default_rng(seed), nnx.state(model)
    nnx.update(
        model, jax.tree.map(lambda x: rng.normal(x.ndim == 1, 0.3, x.shape).astype(dtype), state)
    )
    return model


def build(name, weights=np.float32, **options):
    module = importlib.import_module(f"tunix.models.{name.lower()}.model")
    config = module.ModelConfig(**SIZES | options)
    return randomize(
        nnx.eval_shape(lambda: getattr(module, name)(config, rngs=nnx.Rngs(0))), 0, weights
    )


@jax.jit
def uncached(model, text):
    positions = jnp.broadcast_to(jnp.arange(text.shape[1]), text.shape)
    return model(text, positions, None, positions[:, :, None] >= positions[:, None])[0]
