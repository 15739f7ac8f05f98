"""Greedy output equals plain decoding, whatever the drafter does."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import BUSHY, Fixed, Scripted, Toy, decode, outputs

import specjax
from specjax import drafters

TOY = Toy.make()
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [7], [0, 0, 22, 0]]
BUDGETS = [40, 33, 7]
EXPECTED = [decode(TOY, prompt, n) for prompt, n in zip(PROMPTS, BUDGETS, strict=True)]
TEXTS = [prompt + new for prompt, new in zip(PROMPTS, EXPECTED, strict=True)]


def run(drafter, target=TOY, **options):
    result = specjax.generate(target, drafter, PROMPTS, max_new_tokens=BUDGETS, **options)
    assert outputs(result) == EXPECTED
    assert result.tokens.shape == (3, 40)
    return result


def test_plain_decoding_takes_a_round_for_each_token_after_the_first():
    assert run(None).rounds.tolist() == [39, 32, 6]


def test_a_tree_with_perfect_partly_right_and_wrong_drafts(implementation):
    def rounds(wrong):
        drafter = Scripted.knowing(TEXTS, wrong, parents=BUSHY)
        return run(drafter, adaptive=False, implementation=implementation).rounds.tolist()

    assert rounds(0.0) == [10, 8, 2]
    assert 10 < rounds(0.3)[0] < 39
    assert rounds(1.0)[0] > 20  # a decoy is right now and then


def test_statistics_count_what_was_emitted():
    result = run(Scripted.knowing(TEXTS))
    assert result.rounds.tolist() == [10, 8, 2]
    assert result.accepted_by_depth.tolist() == [[10, 10, 9], [8, 8, 8], [2, 1, 1]]
    assert result.proposed.tolist() == result.accepted.tolist() == [29, 24, 4]


@pytest.mark.parametrize(
    ("implementation", "adaptive"), [("xla", False), ("ffi", False), (None, True)]
)
def test_wild_proposals_change_nothing(implementation, adaptive):
    wild = np.array([-(2**31), -1, 0, 1, 2, 3, 5, 22, 23, 2**31 - 1], np.int32)
    odd = np.array([np.nan, np.inf, -1, 0.5, 1], np.float32)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        tokens, parents, chances = (jnp.asarray(rng.choice(x, (3, 8))) for x in (wild, wild, odd))
        drafter = Fixed(tokens, parents, chances=chances)
        run(drafter, implementation=implementation, adaptive=adaptive)


@pytest.mark.parametrize("drafter", [drafters.Lookup(5), drafters.Recycle(8)], ids=repr)
def test_model_free_drafters(drafter):
    assert run(drafter, adaptive=False).proposed[0] > 0


@pytest.mark.thorough
def test_a_draft_model_that_is_the_target_is_always_right_and_one_that_is_nan_is_harmless():
    def drafter(model):
        return drafters.DraftModel(model, width=3, depth=3, nodes=22)

    assert run(drafter(Toy(TOY.table * 20)), adaptive=False).rounds.tolist() == [10, 8, 2]
    assert run(drafter(Toy(TOY.table * jnp.nan)), adaptive=False).rounds.tolist() == [39, 32, 6]


@pytest.mark.parametrize("vocab", [9, 40])
@pytest.mark.thorough
def test_a_draft_model_with_another_vocabulary(vocab):
    # The toy answers an id that it lacks with NaN, after which it would draft nothing.
    result = run(drafters.DraftModel(Toy.make(vocab), depth=2), adaptive=False)
    assert result.proposed[0] >= 2 * result.rounds[0] - 3


@pytest.mark.thorough
def test_a_draft_model_keeps_within_its_own_limits():
    model = dataclasses.replace(TOY, max_context=24, max_block=4, chains_only=True)
    result = run(drafters.DraftModel(model, depth=3), adaptive=False)
    assert result.accepted.tolist() == [12, 18, 4]


@pytest.mark.parametrize(
    "limits",
    [{"max_block": 3}, {"chains_only": True, "max_context": 48}, {"skips_padding": False}],
    ids=str,
)
@pytest.mark.thorough
def test_the_round_keeps_within_a_targets_limits(limits):
    drafter = Scripted.knowing(TEXTS, 0.2, parents=(-1, 0, 0, 2, 3, 4))
    assert run(drafter, dataclasses.replace(TOY, **limits)).proposed[0] > 0


@pytest.mark.thorough
def test_long_prompts_run_in_chunks():
    prompts = [np.random.default_rng(n).integers(0, 23, n).tolist() for n in (300, 128, 129, 5)]
    result = specjax.generate(TOY, drafters.DraftModel(TOY, depth=2), prompts, max_new_tokens=7)
    assert outputs(result) == [decode(TOY, prompt, 7) for prompt in prompts]
    assert result.rounds.tolist() == [2] * 4


@pytest.mark.thorough
@pytest.mark.long
def test_with_x64_and_no_rank_promotion():
    parts = drafters.Recycle(8), drafters.DraftModel(TOY, width=2, depth=2), drafters.Lookup(4)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        run(drafters.Merge(*parts))
        run(drafters.Lookup(4), dataclasses.replace(TOY, skips_padding=False))


@pytest.mark.thorough
def test_under_vmap():
    def generate(prompts):
        return specjax.generate(TOY, drafters.Lookup(3), prompts, max_new_tokens=9).tokens

    tokens = jax.vmap(generate)(jnp.array([[[3, 1]], [[7, 7]]]))
    assert tokens[:, 0].tolist() == [decode(TOY, [3, 1], 9), decode(TOY, [7, 7], 9)]


class Recurrent(NamedTuple):
    """A user's own target, from public names alone: s <- 2 s + token, which cannot be rewound."""

    table: jax.Array
    chains_only = True

    def init_cache(self, batch, slots):
        return jnp.full(batch, 5, jnp.int32)

    def states(self, cache, block):
        def absorb(state, token):
            return ((2 * state + token) % 101,) * 2

        return jax.lax.scan(absorb, jnp.where(block.start == 0, 0, cache), block.tokens.T)[1].T

    def forward(self, cache, block):
        return specjax.Output(self.table[self.states(cache, block)]), cache

    def commit(self, cache, block, path, count):
        last = self.states(cache, block)[jnp.arange(len(count)), count - 1]
        return jnp.where(count > 0, last, cache)

    def logits(self, text):
        return np.asarray(self.table)[functools.reduce(lambda s, t: (2 * s + t) % 101, text, 0)]


@pytest.mark.thorough
def test_recurrent_state_is_committed_with_the_accepted_tokens_only():
    target = Recurrent(TOY.table)
    draft = Recurrent(TOY.table.at[::3].multiply(-1))
    result = specjax.generate(
        target, drafters.DraftModel(draft, depth=3), PROMPTS, max_new_tokens=40
    )
    assert outputs(result) == [decode(target, prompt, 40) for prompt in PROMPTS]
    assert 0 < result.accepted.sum() < result.proposed.sum()
