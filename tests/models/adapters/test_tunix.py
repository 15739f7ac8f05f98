"""Against tunix itself. `make test-tunix` runs these alone, since tunix changes Flax's config."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.toys import BUSHY, Scripted
from support.tunix_models import build, randomize, uncached
from support.wrapped_models import TEXT, assert_computes, read, temporaries

import specjax
from specjax import drafters, models, testing

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(params=["Qwen3", "Llama3"])
def model(request):
    return build(request.param)


def test_it_computes_the_modules_own_logits_and_keeps_every_rule(model):
    assert_computes(models.from_tunix(model), uncached(model, TEXT))
    testing.check_target(models.from_tunix(model))


def test_ragged_requests_and_trees_through_new_weights(model, caplog):
    prompts = [[3, 1, 4, 1, 5], [9]]
    for seed in 0, 1:
        randomize(model, seed)
        texts = np.array([prompt + [0] * (12 - len(prompt)) for prompt in prompts], np.int32)
        for end in range(1, 12):
            best = np.asarray(uncached(model, texts))[:, end - 1].argmax(-1)
            texts[:, end] = np.where([end >= len(p) for p in prompts], best, texts[:, end])
        drafter = Scripted.knowing(texts, 0.2, parents=BUSHY)
        caplog.clear()
        with jax.log_compiles():
            result = specjax.generate(
                models.from_tunix(model), drafter, prompts, max_new_tokens=[7, 11], adaptive=False
            )
        assert ("Compiling" in caplog.text) == (seed == 0)
        testing.assert_same_output(result, [texts[0, 5:], texts[1, 1:]])
        assert result.accepted.min() > 1


def test_a_nan_does_not_outlive_its_request(model):
    expected = uncached(model, TEXT)
    model.embedder.input_embedding = nnx.Param(
        jnp.asarray(model.embedder.input_embedding[...]).at[17].set(jnp.nan)
    )
    logits, used = read(models.from_tunix(model), np.full_like(TEXT, 17))
    assert np.isnan(logits).all()
    np.testing.assert_allclose(read(models.from_tunix(model), TEXT, used)[0], expected, atol=1e-4)


def test_the_adapter_adds_no_copy_of_the_cache():
    model = build("Llama3", num_layers=4, num_heads=2, head_dim=256)
    # jax 0.10 does not fuse tunix's write into its transpose, and copies the cache for it.
    copies = jax.__version_info__ < (0, 11)
    assert temporaries(models.from_tunix(model), drafters.Lookup(2)) < copies + 1.5 / 4


def test_bfloat16():
    testing.check_target(models.from_tunix(build("Llama3", jnp.bfloat16)))
    testing.check_target(models.from_tunix(build("Qwen3", dtype=jnp.bfloat16)))


def test_a_module_that_is_set_up_for_training():
    plain = build("Qwen3")
    remat = type(plain.config.remat_config).BLOCK
    model = build("Qwen3", use_flash_attention=True, remat_config=remat)
    assert_computes(models.from_tunix(model), uncached(plain, TEXT))
    assert model.layers[0].attn.config.use_flash_attention
