import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.packing import weights_of

from specjax import models
from specjax._checkpoint.files import Checkpoint
from specjax._nn.linear import linear
from specjax._targets import chain

FOLDER = Path(__file__).parent / "golden" / "qwen3_bias_bf16"


@dataclasses.dataclass
class Card:
    compute_capability: str
    room: float | None  # for so many copies of the weights in float32
    platform = "gpu"
    device_kind = "Tesla T4"

    def memory_stats(self):
        if self.room is None:
            return None
        return {"bytes_limit": 999 + self.room * 4 * Checkpoint(FOLDER).size, "bytes_in_use": 999}


def load_on(card, monkeypatch, **options):
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    return models.from_pretrained(FOLDER, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("card", "given", "expected"),
    [
        (Card("7.5", 2), None, jnp.float32),
        (Card("6.0", None), None, jnp.float32),
        (Card("7.5", 1), "bfloat16", jnp.bfloat16),
        (Card("8.0", 1), None, jnp.bfloat16),
        (Card("12.0", 1), None, jnp.bfloat16),
        (Card("gfx90a", 1), None, jnp.bfloat16),
    ],
)
def test_the_default_dtype_suits_the_card(card, given, expected, monkeypatch):
    model = load_on(card, monkeypatch, dtype=given)
    assert (model.dtype, model.implementation) == (expected, "xla")


def test_float16_is_the_last_resort_and_is_near_transformers(monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="T4 has no bfloat16"):
        model = load_on(Card("7.5", 1), patch)
    assert model.dtype == jnp.float16
    expected = np.load(FOLDER / "expected.npz")

    @jax.jit
    def score(model, tokens):
        batch, length = tokens.shape
        block = chain(tokens, jnp.zeros(batch, jnp.int32), jnp.full(batch, length, jnp.int32))
        # As on a GPU: on a CPU the cache would be float32.
        cache = jax.tree.map(lambda rows: rows.astype(jnp.float16), model.init_cache(batch, length))
        return model.forward(cache, block)[0].logits

    error = abs(score(model, expected["tokens"].astype(np.int32)) - expected["logits"])
    assert 0 < error.mean() < 0.003 * expected["logits"].std()


def test_float16_takes_inputs_past_its_range():
    rng = np.random.default_rng(0)
    matrix, x = rng.normal(size=(5, 8)), rng.normal(size=(2, 8)) * [[1], [1e7]]
    weights = weights_of(matrix, jnp.float16, packed=False)
    product = jax.jit(linear)(x.astype(np.float32), weights, np.ones(2, bool))
    assert (abs(product - x @ matrix.T).max(1) < np.array([0.01, 1e5])).all()


def test_float16_runs_on_xla_only():
    assert models.from_pretrained(FOLDER, dtype=jnp.float16).implementation == "xla"
    with pytest.raises(ValueError, match="'ffi' has no float16"):
        models.from_pretrained(FOLDER, dtype="float16", implementation="ffi")
