"""Differentiating a built-in model gives its gradient, or says how to get it."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from specjax import models
from specjax._targets import chain

FOLDER = Path(__file__).parent / "golden" / "llama"


@jax.jit
def loss(model):
    block = chain(np.array([[1, 2, 3]]), np.array([0]), np.array([3]))
    logits = model.forward(model.init_cache(1, 4), block)[0].logits
    return -jax.nn.log_softmax(logits)[0, -1, 4]


@pytest.mark.thorough
def test_jax_grad_on_xla_is_the_slope():
    model = models.from_pretrained(FOLDER, implementation="xla")
    gradient = jax.grad(loss)(model)
    squares = [np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)]
    step = 1e-2 / sum(squares)
    up, down = (
        loss(jax.tree.map(lambda w, g, by=by: np.array(w) + by * np.array(g), model, gradient))
        for by in (step, -step)
    )
    assert min(squares) > 0 and up - down == pytest.approx(2e-2, rel=0.01)


@pytest.mark.long
@pytest.mark.thorough
def test_a_named_gradient_is_the_slope_along_named_weights():
    # Gemma has windows and a tied head, and stores its norms minus 1.
    model = models.from_pretrained(FOLDER.with_name("gemma3"), implementation="xla")
    weights = jax.device_get(models.weights(model))
    gradient = jax.device_get(models.weights(jax.grad(loss)(model), gradient=True))
    for kind in "q_norm", "k_proj", "up_proj", "embed_tokens":
        names = [name for name in weights if kind in name]
        step = 1e-3 / sum(np.square(gradient[name]).sum() for name in names)
        up, down = (
            loss(models.with_weights(model, {n: weights[n] + by * gradient[n] for n in names}))
            for by in (step, -step)
        )
        assert up - down == pytest.approx(2e-3, rel=0.02)


def test_nnx_grad_says_what_to_do(implementation):
    model = models.from_pretrained(FOLDER, implementation=implementation)
    with pytest.raises(TypeError, match=r"implementation='xla', and use jax\.grad"):
        jax.eval_shape(nnx.grad(loss), model)


def test_jax_grad_on_ffi_says_what_to_do():
    model = models.from_pretrained(FOLDER, implementation="ffi")
    with pytest.raises(TypeError, match="no derivative: pass implementation='xla'"):
        jax.eval_shape(jax.grad(loss, allow_int=True), model)
