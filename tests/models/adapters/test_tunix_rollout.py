"""Against tunix's own rollout engine. `make test-tunix` runs these; its learner is a benchmark."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.tunix_models import build, randomize, uncached

# isort: split
import qwix
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.base_rollout import BaseRollout, CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from specjax import drafters, models

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PAD, BOS, EOS = 0, 1, 2
# The third has the pad id inside it, and the last a BOS of its own.
PROMPTS = ["3 14 15 9", "3 14 15 9", "7 0 0 5 8", "1 6"]
CONFIG = RolloutConfig(12, 0.7, max_prompt_length=7, return_logprobs=True)
HERE = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
ELSEWHERE = jax.sharding.Mesh(HERE.devices, ("tp", "fsdp"))


class Numbers:
    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def placed(model):
    nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(HERE, jax.P())))
    return model


def with_lora(model):
    lora = qwix.LoraProvider(module_path=".*(q_proj|down_proj)", rank=2, alpha=2.0)
    inputs = jnp.ones((1, 2), int), jnp.ones((1, 2), int), None, jnp.ones((1, 2, 2), bool)
    return randomize(
        nnx.eval_shape(
            lambda model: qwix.apply_lora_to_model(model, lora, *inputs, rngs=nnx.Rngs(0)), model
        )
    )


@pytest.fixture
def actor():
    return placed(build("Qwen3", num_layers=1))


def engine(actor, mesh=HERE, config=CONFIG, drafter=drafters.Recycle(4)):  # noqa: B008
    make = models.tunix_rollout(drafter, adaptive=False)
    assert issubclass(make.func, BaseRollout)  # what the cluster asks of it
    tokenizer = TokenizerAdapter(Numbers())
    return make(rollout_actor=actor, tokenizer=tokenizer, mesh=mesh, rollout_config=config)


def assert_logprobs_are_those_of(model, output, temperature=CONFIG.temperature):
    for row, prompt in enumerate(output.left_padded_prompt_tokens):
        prompt, answer = prompt[prompt != PAD], output.tokens[row]
        text = np.pad(np.concatenate([prompt, answer]), (0, 19 - len(prompt) - len(answer)))
        logits = np.asarray(uncached(model, text[None]))[0, len(prompt) - 1 :] / temperature
        expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        chosen = expected[np.arange(len(answer)), answer]
        np.testing.assert_allclose(output.logprobs[row], chosen, atol=1e-4)
    assert sum(map(len, output.tokens)) > 8


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": None}], ids=["top_k", "greedy"])
def test_where_chance_plays_no_part_it_returns_what_tunix_does(actor, options):
    theirs, ours = VanillaRollout(actor, Numbers(), CacheConfig(19, 1, 2, 8)), engine(actor)
    config = dataclasses.replace(CONFIG, eos_tokens=[EOS, 11], **options)
    expected, found = theirs.generate(PROMPTS, config), ours.generate(PROMPTS, config)
    assert found.text == expected.text and found.logits == expected.logits
    assert len({len(tokens) for tokens in found.tokens}) > 1, "some must end early"
    np.testing.assert_array_equal(
        found.left_padded_prompt_tokens, expected.left_padded_prompt_tokens
    )
    for row in range(len(PROMPTS)):
        np.testing.assert_array_equal(found.tokens[row], expected.tokens[row])
        np.testing.assert_allclose(found.logprobs[row], expected.logprobs[row], atol=1e-4)
    texts = found.left_padded_prompt_tokens, np.full((4, 2), 5)
    np.testing.assert_allclose(
        ours.get_per_token_logps(*texts), theirs.get_per_token_logps(*texts), atol=1e-6
    )


def test_each_row_and_each_call_has_its_own_samples_which_a_seed_repeats(actor):
    def two_calls(seed):
        rollout, config = engine(actor), dataclasses.replace(CONFIG, seed=seed, top_p=0.95)
        return [rollout.generate(PROMPTS, config) for _ in range(2)]

    first, second = two_calls(None)
    assert first.text != second.text and first.text[0] != first.text[1]
    assert [each.text for each in two_calls(jax.random.PRNGKey(0))] == [first.text, second.text]
    assert two_calls(1)[0].text != first.text
    assert_logprobs_are_those_of(actor, second)


def test_earlier_steps_save_passes(actor):
    rollout, config = engine(actor), dataclasses.replace(CONFIG, top_k=1, eos_tokens=[PAD])
    rounds = []
    for _ in range(2):
        rollout.generate(PROMPTS, config)
        rounds.append(rollout.last_result.rounds.sum())
    assert rounds[1] < rounds[0] and rollout.last_result.memory.requests == 2 * len(PROMPTS)


def test_on_the_actors_mesh_it_follows_the_actor(actor, caplog):
    rollout = engine(actor)
    assert rollout.model() is actor
    rollout.generate(PROMPTS, CONFIG)
    placed(randomize(actor, 1))
    with jax.log_compiles():
        output = rollout.generate(PROMPTS, dataclasses.replace(CONFIG, temperature=1.3))
    # The first call has no memory to copy into its state.
    assert set(re.findall(r"Compiling jit\((\w+)", caplog.text)) <= {"_allocate"}
    assert_logprobs_are_those_of(actor, output, 1.3)


def test_on_another_mesh_it_takes_lora_weights_on_the_device(caplog):
    actor = placed(with_lora(build("Qwen3", num_layers=1)))
    rollout = engine(actor, ELSEWHERE, drafter=None)
    before = rollout.generate(PROMPTS, CONFIG)
    assert_logprobs_are_those_of(actor, before)
    nnx.update(
        actor, jax.tree.map(jnp.negative, nnx.state(actor, nnx.PathContains("kernel_lora_a")))
    )
    with pytest.raises(AssertionError):
        assert_logprobs_are_those_of(actor, before)
    with jax.log_compiles():
        with (
            jax.transfer_guard_host_to_device("disallow_explicit"),
            jax.transfer_guard_device_to_host("disallow_explicit"),
        ):
            rollout.update_params(nnx.state(actor, nnx.LoRAParam), (nnx.LoRAParam,))
        after = rollout.generate(PROMPTS, CONFIG)
    assert "Compiling" not in caplog.text
    assert_logprobs_are_those_of(actor, after)


def test_a_copy_keeps_its_data_type(actor):
    rollout = engine(actor, ELSEWHERE, dataclasses.replace(CONFIG, data_type=jnp.bfloat16))
    rollout.update_params(nnx.state(placed(randomize(actor, 1))), (nnx.Param,))
    for held, own in zip(*map(jax.tree.leaves, (rollout.model(), actor)), strict=True):
        assert held.sharding.mesh == ELSEWHERE and own.dtype == np.float32
        np.testing.assert_array_equal(held, np.asarray(own).astype(jnp.bfloat16), strict=True)


def test_mistakes_and_faults_raise(actor):
    with pytest.raises(TypeError, match="Qwen3 or Llama3"):
        engine(nnx.Dropout(0))
    rollout = engine(actor)
    with pytest.raises(ValueError, match=r"no parameter layers\.1\."):
        rollout.update_params(nnx.state(placed(build("Qwen3"))))
    with pytest.raises(ValueError, match=r"must have shape \(19, 16\), got \(20, 16\)"):
        rollout.update_params(nnx.state(placed(build("Qwen3", num_layers=1, vocab_size=20))))
    with pytest.raises(ValueError, match="temperature must be"):
        rollout.generate(PROMPTS, dataclasses.replace(CONFIG, temperature=-1))
    actor.final_norm.w[...] *= np.nan
    with pytest.raises(RuntimeError, match="NON_FINITE"):
        rollout.generate(PROMPTS, CONFIG)
