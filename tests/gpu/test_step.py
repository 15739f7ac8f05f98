"""A real model's whole step: no spills, no host, no copy of the cache, and few launches."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import pytest
from gpu.emulated import emulate_pallas
from gpu.offline import CAPABILITY, compile_offline, pretending
from gpu.steps import SIZES, any_tree, compile_step, llama
from support import draw_cases
from support.toys import BUSHY, Scripted, Toy, decode

import specjax
from specjax import Status, drafters
from specjax._round import kernels
from specjax._round.logits import NodeLogits
from specjax._util.indexing import ints

KERNELS = {f"specjax_{x}" for x in ("build_block", "best_tokens", "accept", "commit_kv")}
STEPS = {
    "small": (any_tree("small", 4), {}),
    "large": (any_tree("large", 28), {"adaptive": False, "stop_sequences": [[1, 2]]}),
}


def only_on(capability):
    """For what is slow to compile: each capability takes its share."""
    return pytest.mark.skipif(capability != CAPABILITY, reason=f"compiled for {capability} alone")


def sound_step(implementation, size, drafter, **options):
    """The round's launches, once the rest has been checked."""
    program, state = compile_step(implementation, size, drafter, **options)
    assert bool(program.kernels) == (implementation == "pallas")
    assert not any(kernel.spilled for kernel in program.kernels)
    assert not program.hlo.host_transfers()
    assert not program.hlo.waits("while")
    assert not program.hlo.sorts_of(state.vocab_size)
    arrays = jax.tree.leaves(state.cache)
    assert not program.hlo.copies(arrays[0])
    assert program.memory.alias_size_in_bytes >= sum(x.size * x.dtype.itemsize for x in arrays)
    return program.hlo.launches()


@pytest.mark.parametrize("size", STEPS)
def test_on_pallas_a_greedy_round_is_five_launches(size):
    drafter, options = STEPS[size]
    launches = sound_step("pallas", size, drafter, **options)
    assert set(launches) >= KERNELS
    assert len(launches) <= 5, launches


@pytest.mark.parametrize(
    "size",
    [pytest.param("small", marks=only_on("8.0")), pytest.param("large", marks=only_on("9.0"))],
)
def test_on_xla(size):
    drafter, options = STEPS[size]
    assert len(sound_step("xla", size, drafter, **options)) <= 80


@only_on("8.9")
def test_a_tree_of_any_depth_takes_no_more_launches():
    launches = sound_step("pallas", "small", any_tree("small", 300), adaptive=False)
    assert len(launches) <= 5, launches


@only_on("9.0")
def test_the_default_drafter_in_a_batch_that_chooses_its_trees_size():
    launches = sound_step("pallas", "large", drafters.Recycle())
    assert len(launches) <= 20, launches


@pytest.mark.parametrize(
    ("size", "drafter"),
    [
        pytest.param("small", drafters.Recycle(), marks=only_on("8.0")),
        pytest.param("large", any_tree("large", 28), marks=only_on("8.9")),
    ],
)
def test_a_round_sampled_with_top_p_is_at_most_25_launches(size, drafter):
    options = {"sampling": specjax.Sampling(temperature=0.8, top_p=0.9), "key": jax.random.key(0)}
    launches = sound_step("pallas", size, drafter, eos_token_ids=[2], **options)
    assert len(launches) <= 25, launches


def test_the_kernels_of_a_sampled_round_with_every_option_do_not_spill():
    vocabulary, batch, _ = SIZES["large"]
    target, drafter = llama(vocabulary, "pallas"), any_tree("large", 28)
    sampling = specjax.Sampling(0.8, logit_bias=jnp.zeros(vocabulary))
    options = {"max_new_tokens": 9, "eos_token_ids": [2, 3], "stop_sequences": [[1, 2]]}
    options |= {"sampling": sampling, "key": jax.random.key(0), "implementation": "pallas"}
    with pretending():
        init = functools.partial(specjax.init, prompts=[[1, 2]] * batch, **options)
        state = jax.eval_shape(init, target, drafter)

    def accept(state, tokens, parents, logits):
        block = kernels.build_block(state, specjax.Proposal(tokens, parents, tokens >= 0))
        return kernels.accept_and_append(NodeLogits(state, block, logits), block)

    logits = jax.ShapeDtypeStruct((batch, 28, vocabulary), jnp.bfloat16)
    program = compile_offline(accept, state, ints(batch, 28), ints(batch, 28), logits)
    assert "specjax_sample_tokens" in program.hlo.kernel_names()
    assert not any(kernel.spilled for kernel in program.kernels)


@only_on("9.0")
def test_the_ptx_of_a_sampled_round_gives_what_xla_does():
    with emulate_pallas():
        draw_cases.assert_rounds_process_logits_as_xla_does(300, 9)


@only_on("8.0")
def test_the_ptx_of_the_round_gives_what_xla_does():
    toy, prompts = Toy.make(vocab_size=200), [[3, 1, 4], [7], [5, 5], [9]]
    new = [decode(toy, prompt, 12) for prompt in prompts]
    texts = [prompt + tokens for prompt, tokens in zip(prompts, new, strict=True)]
    drafter = Scripted.knowing(texts, 0.15, vocab_size=200, parents=(*BUSHY, 7, 8))
    eos = next(token for token in new[1][3:] if token not in new[0] + new[2] + new[3])
    options = {"eos_token_ids": [eos], "stop_sequences": [new[2][3:6]], "capacity": 12}
    state = specjax.init(toy, drafter, prompts, max_new_tokens=[12, 12, 12, 5], **options)
    step, poisoned = jax.jit(specjax.step), Toy(toy.table.at[:, 150].set(jnp.nan))

    def compared(target, state):
        with emulate_pallas():
            fused = step(target, drafter, dataclasses.replace(state, implementation="pallas"))
            fused = jax.block_until_ready(fused)
        expected = step(target, drafter, state)
        chex.assert_trees_all_close(*map(jax.tree.leaves, (fused, expected)), rtol=1e-5)
        return expected[0]

    assert (compared(poisoned, state).status == Status.NON_FINITE).all()
    while state.running.any():
        state = compared(toy, state)
    assert state.status.tolist() == [Status.CACHE_FULL, Status.EOS, Status.STOP, Status.LENGTH]
    assert state.result().accepted.sum() > 8
