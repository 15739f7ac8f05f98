"""A round is one program: no host, no recompiling, no copy of the cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Scripted, Toy, decode, outputs

import specjax
from specjax import Sampling, Status, drafters, rules

TOY = Toy.make()


def test_a_loop_of_ones_own_with_donation():
    prompts, lengths, budgets = (
        jnp.array([[3, 1, 4], [7, 0, 0]]),
        jnp.array([3, 1]),
        jnp.array([9, 9]),
    )
    drafter = drafters.DraftModel(TOY, depth=2)
    state = specjax.init(TOY, drafter, prompts, prompt_lengths=lengths, max_new_tokens=budgets)
    early, step = state.result(), jax.jit(specjax.step, donate_argnums=2)
    streamed = outputs(early)
    while (state.status == Status.RUNNING).any():
        state, info = step(TOY, drafter, state)
        for text, tokens, count in zip(streamed, info.tokens, info.count, strict=True):
            text += tokens[:count].tolist()
    assert streamed == outputs(state.result()) == [decode(TOY, [3, 1, 4], 9), decode(TOY, [7], 9)]
    assert not any(x.is_deleted() for x in jax.tree.leaves((prompts, lengths, budgets, early, TOY)))


def test_a_proposal_can_be_masked_between_propose_and_verify():
    drafter = Scripted.knowing([[7, *decode(TOY, [7], 9)]])
    state = specjax.init(TOY, drafter, [[7]], max_new_tokens=9)
    state, proposal = jax.jit(specjax.propose)(TOY, drafter, state)
    verify = jax.jit(specjax.verify)
    masked = dataclasses.replace(proposal, valid=proposal.valid.at[0, 2].set(False))
    assert verify(TOY, drafter, state, proposal)[1].count[0] == 4
    assert verify(TOY, drafter, state, masked)[1].tree.valid.tolist() == [
        [True, True, False, False]
    ]
    assert verify(TOY, drafter, state, masked)[1].count[0] == 2


def test_values_do_not_recompile(caplog):
    def generate(seed, length, memory):
        return specjax.generate(
            Toy.make(seed=seed),
            drafters.Recycle(6),
            [[1] * length, [2]],
            max_new_tokens=[5 + 7 * seed, 3],
            eos_token_ids=range(seed),
            stop_sequences=[[1] * (seed + 1)] * (seed + 1),
            sampling=Sampling(temperature=seed / 2, top_p=1 - seed / 9, top_k=seed),
            key=jax.random.key(seed),
            memory=memory,
        )

    with jax.log_compiles():
        memory = generate(0, 3, generate(0, 3, None).memory).memory
        assert "Compiling" in caplog.text
        caplog.clear()
        for seed in (1, 2, 3):
            generate(seed, 20 * seed, memory)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("skips_padding", [True, False])
def test_step_stays_on_the_device_and_bakes_in_no_weights(skips_padding):
    target = Toy.make(states=5000, skips_padding=skips_padding)
    state = specjax.init(target, drafters.Lookup(6), [[1]], max_new_tokens=9)
    text = jax.jit(specjax.step).lower(target, drafters.Lookup(6), state).as_text()
    assert not any(word in text for word in ("callback", "infeed", "outfeed", "stablehlo.send"))
    assert len(text) < np.asarray(target.table).nbytes


def test_classes_of_one_shape_never_share_a_program():
    structure = jax.tree.structure
    assert structure(rules.Rejection()) != structure(rules.BlockVerification())
    assert structure(drafters.Lookup(4)) != structure(drafters.Recycle(4))
    assert structure(drafters.Lookup(4)) == structure(drafters.Lookup(4))
