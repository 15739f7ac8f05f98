"""Under a constraint, every drafter gives the tokens of plain decoding with a mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import BUSHY, Bigram, Fixed, Scripted, Toy, counting, decode, outputs

import specjax
from specjax import Sampling, Status, drafters
from specjax._grammar.automaton import forcing
from specjax._sampling.noise import parse_noise
from specjax.constraints import Automaton

pytestmark = pytest.mark.thorough

TOY, VOCAB, EOS, BUDGET = Toy.make(), 23, 22, 30
PROMPTS = [[3, 1, 4], [7], [5, 5], [9, 9, 9, 9]]
KEY, WARM = jax.random.key(3), Sampling(temperature=1.5)


def random_grammar(seed, states=12):
    """Half of its states have one way on, and the last may end."""
    random = np.random.default_rng(seed)
    return {
        state: {
            int(token): (state + int(random.integers(1, 3))) % states
            for token in random.choice(EOS, random.choice([1, 5]), replace=False)
        }
        for state in range(states)
    }, [states - 1]


GRAMMARS = [random_grammar(0), random_grammar(1), None, random_grammar(2)]
AUTOMATA = [grammar and Automaton.from_transitions(*grammar) for grammar in GRAMMARS]


def masked_decoding(sampled):
    noise = np.zeros((len(PROMPTS), 64, VOCAB))
    if sampled:
        positions = np.tile(np.arange(64), (len(PROMPTS), 1))
        gumbel = parse_noise(WARM, KEY, len(PROMPTS), VOCAB).gumbel
        noise = WARM.temperature * np.asarray(
            jax.jit(lambda: gumbel(positions, jnp.arange(VOCAB)[None, None]))()
        )

    def one(prompt, grammar, noise):
        def choose(logits, text):
            allowed, state = range(VOCAB), 0
            if grammar:
                transitions, accepting = grammar
                for token in text[len(prompt) :]:
                    state = transitions[state][token]
                allowed = [*transitions[state], *[EOS] * (state in accepting)]
            return max(allowed, key=lambda token: logits[token] + noise[len(text), token])

        return decode(TOY, prompt, BUDGET, [EOS], choose)

    return list(map(one, PROMPTS, GRAMMARS, noise))


def knowing(expected):
    texts = [prompt + new for prompt, new in zip(PROMPTS, expected, strict=True)]
    return Scripted.knowing(texts, 0.2, parents=BUSHY)


DRAFTERS = {
    "none": lambda expected: None,
    "tree": knowing,
    "lookup": lambda expected: drafters.Lookup(4),
    "recycle": lambda expected: drafters.Recycle(6),
    "model": lambda expected: drafters.DraftModel(TOY, depth=2),
}


def generate(drafter, target=TOY, **options):
    options = {"max_new_tokens": BUDGET, "eos_token_ids": [EOS], "constraint": AUTOMATA} | options
    return specjax.generate(target, drafter, PROMPTS, **options)


@pytest.mark.parametrize(
    "name",
    [x if x in ("none", "tree") else pytest.param(x, marks=pytest.mark.long) for x in DRAFTERS],
)
def test_greedy_and_sampled(name):
    # With a key, a temperature of 0 is greedy in the same program.
    for sampled in False, True:
        expected = masked_decoding(sampled)
        sampling = WARM if sampled else Sampling(temperature=0.0)
        cheap = specjax.Cost([1, 99], [1, 1.01])  # or the grafts would take every node
        result = generate(DRAFTERS[name](expected), sampling=sampling, key=KEY, cost=cheap)
        assert outputs(result) == expected
        assert result.accepted.sum() > 10
        # The unconstrained request gets no graft, so its drafts are the drafter's.
        assert (result.proposed[GRAMMARS.index(None)] > 0) == (name != "none")


@pytest.mark.long
def test_a_target_that_takes_only_chains():
    expected = masked_decoding(sampled=False)
    result = generate(knowing(expected), Toy.make(chains_only=True, max_block=6))
    assert outputs(result) == expected
    assert result.accepted.sum() > 10


def line(*tokens, accepting=True):
    transitions = {i: {token: i + 1} for i, token in enumerate(tokens)}
    return Automaton.from_transitions(transitions, [len(tokens)] * accepting)


def test_grafts_need_no_drafter():
    text = [*range(10), 0, 1]
    options = {"max_new_tokens": 20, "eos_token_ids": [11], "constraint": line(*text)}
    for graft, rounds in (True, 2), (False, 12):
        result = specjax.generate(counting(), None, [[5]], graft=graft, **options)
        assert outputs(result) == [[*text, 11]]
        assert result.rounds.tolist() == [rounds]


@pytest.mark.long
def test_only_forcing_overrules_the_targets_spelling():
    # The target counts, so it spells the fixed text 1 2 3 where the graft is 1 7 3.
    free = Automaton.from_transitions({0: {1: 1}, 1: {2: 2, 7: 2}, 2: {3: 3}}, [3])
    free.jump_tokens[1] = 7
    options = {"max_new_tokens": 9, "eos_token_ids": [11], "constraint": [free, forcing(free)]}
    result = specjax.generate(counting(), None, [[0], [0]], **options)
    assert outputs(result) == [[1, 2, 3, 11], [1, 7, 3, 11]]
    assert result.rounds.tolist() == [2, 1]


def test_drafts_past_the_end_of_a_grammar_and_dead_ends():
    start, a, b, eos = range(4)
    # The first token comes with the prompt. The logits are NaN only where nothing may be asked.
    target = Bigram(jnp.zeros((4, 4)).at[eos].set(jnp.nan))
    drafter = Fixed.chain([a, b, eos, a], [a, a, b, b], [a, b, eos, a])
    constraint = [line(start, a, b)] * 2 + [line(start, a, accepting=False)]
    options = {"max_new_tokens": 9, "eos_token_ids": [eos], "graft": False, "adaptive": False}
    state = specjax.init(target, drafter, [[start]] * 3, constraint=constraint, **options)
    state, info = jax.jit(specjax.step)(target, drafter, state)
    assert info.tokens.tolist() == [[a, b, eos, -1, -1], [a, b, -1, -1, -1], [a, -1, -1, -1, -1]]
    assert state.status.tolist() == [Status.EOS, Status.RUNNING, Status.DEAD_END]
