"""The round on Pallas kernels does exactly what it does on `xla`."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import index_cases as cases
from support.toys import BUSHY, Fixed, Scripted, Toy, decode, outputs

import specjax
from specjax import Sampling, Status, drafters, rules
from specjax.constraints import Automaton

pytestmark = pytest.mark.pallas
slow = pytest.mark.pallas(slow=True)

VOCAB = 128  # a whole vector, which the interpreter reads in one access
TOY = Toy.make(VOCAB)
PROMPTS = [[3, 1, 4], [7], [0, 0, 22, 0]]
NEW = [decode(TOY, prompt, 40) for prompt in PROMPTS]
TEXTS = [prompt + new for prompt, new in zip(PROMPTS, NEW, strict=True)]
step = jax.jit(specjax.step)


def on(implementation, value):
    return dataclasses.replace(value, implementation=implementation)


def assert_same(actual, expected):
    """Floats, such as logprobs, may be summed in another order."""
    actual, expected = (jax.tree.leaves_with_path(jax.device_get(x)) for x in (actual, expected))
    for (path, got), (_, wanted) in zip(actual, expected, strict=True):
        name = jax.tree_util.keystr(path)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_allclose(got, wanted, rtol=1e-5 * (got.dtype.kind == "f"), err_msg=name)


def rough_draft(rng, state, nodes, chances, wrong=0.15):
    """Trees that mostly follow the text to come, with some wild parents, tokens and chances."""
    parents = cases.parents(rng, len(TEXTS), nodes)
    depths = np.asarray(specjax.ops.build_tree(parents).depths)
    right = [
        np.take(text, length - 1 + depth, mode="clip")
        for text, length, depth in zip(TEXTS, state.lengths.tolist(), depths, strict=True)
    ]
    others = cases.indices(rng, -7, VOCAB + 2, *parents.shape, wildness=0.3)
    tokens = np.where(rng.random(parents.shape) < wrong, others, right).astype(np.int32)
    odd = np.float32([np.nan, np.inf, -1, 0, 0.11, 0.37, 0.83])
    return Fixed(tokens, parents, chances=rng.choice(odd, parents.shape) if chances else None)


def rounds(target, seed, count, nodes=5, chances=False, change=lambda state: state, **options):
    """Compares each round's state and info, and returns the last state and every info."""
    rng, infos = np.random.default_rng(seed), []
    blank = np.zeros((len(PROMPTS), nodes), np.int32)
    first = Fixed(blank, blank, chances=blank.astype(np.float32) if chances else None)
    state = change(specjax.init(target, first, PROMPTS, implementation="xla", **options))
    for _ in range(count):
        drafter = rough_draft(rng, state, nodes, chances)
        fused, fused_info = step(target, drafter, on("pallas", state))
        state, info = step(target, drafter, state)
        assert_same((fused, fused_info), (state, info))
        infos.append(info)
    return state, infos


SIZED = dataclasses.replace(TOY, skips_padding=False)  # so it runs 1, 4 or 5 nodes
ENDLESS = {"max_new_tokens": 40, "stop_sequences": [], "eos_token_ids": []}


def poisoned(row, emitted):
    """The target, with a NaN where it would choose that request's next token."""
    logits = TOY.logits(PROMPTS[row] + NEW[row][:emitted])
    state = np.flatnonzero((np.asarray(TOY.table) == logits).all(1))
    return dataclasses.replace(SIZED, table=TOY.table.at[state, 9].set(jnp.nan))


@pytest.mark.parametrize(
    ("target", "options", "statuses"),
    [
        (
            SIZED,
            {"max_new_tokens": [5, 9, 9], "eos_token_ids": [NEW[1][3]]}
            | {"stop_sequences": [[[NEW[0][4] + 1]], [[7, *NEW[1][:2]]], [[5], NEW[2][:4]]]},
            [Status.LENGTH, Status.EOS, Status.STOP],
        ),
        (poisoned(0, 3), {"max_new_tokens": [9, 0, 3]}, [Status.NON_FINITE, *[Status.LENGTH] * 2]),
    ],
    ids=["endings", "NaN"],
)
@pytest.mark.long
def test_every_ending(target, options, statuses):
    state, infos = rounds(target, 0, 4, **ENDLESS | options)
    assert state.status.tolist() == statuses
    assert max(info.count.max() for info in infos) > 1


def test_a_request_that_a_traced_negative_budget_made_invalid_stays_empty():
    def change(state):
        requests = dataclasses.replace(state.requests, budgets=state.requests.budgets.at[1].set(-3))
        status = state.status.at[1].set(Status.INVALID_INPUT)
        return dataclasses.replace(state, requests=requests, status=status)

    _, (info,) = rounds(SIZED, 0, 1, change=change, **ENDLESS)
    assert info.count[1] == 0


def with_calibration(hits, turn):
    def change(state):
        counts = {"rounds": 20, "hits": hits, "expected_hits": 20}
        counts = {
            name: jnp.full(len(PROMPTS), value, jnp.float32) for name, value in counts.items()
        }
        acceptance = dataclasses.replace(state.tree_budget.acceptance, **counts)
        tree_budget = dataclasses.replace(
            state.tree_budget, acceptance=acceptance, step=jnp.int32(turn)
        )
        return dataclasses.replace(state, tree_budget=tree_budget)

    return change


@pytest.mark.parametrize(("hits", "turn", "nodes"), [(20, 1, 5), (0.9, 1, 1), (0.9, 8, 5)], ids=str)
def test_the_size_follows_the_calibration_and_probes(hits, turn, nodes):
    cost = specjax.Cost([1, 15], [1, 1 + 1e-5])
    _, (info,) = rounds(SIZED, 1, 1, change=with_calibration(hits, turn), cost=cost, **ENDLESS)
    assert np.flatnonzero(info.tree.valid.any(0)).max() + 1 == nodes


@slow
def test_a_whole_sampled_generation():
    def generate(drafter, implementation):
        return specjax.generate(
            TOY,
            drafter,
            PROMPTS,
            max_new_tokens=[6, 4, 0],
            sampling=Sampling(temperature=[0.9, 0.0, 1.0]),
            key=jax.random.key(3),
            implementation=implementation,
        )

    shape = {"vocab_size": VOCAB, "parents": (-1, 0, 0, 2)}
    plain = outputs(generate(Scripted.knowing(PROMPTS, **shape), "xla"))
    texts = [prompt + new for prompt, new in zip(PROMPTS, plain, strict=True)]
    drafter = Scripted.knowing(texts, **shape)
    result = generate(drafter, "pallas")
    assert_same(result, generate(drafter, "xla"))
    assert outputs(result) == plain
    assert result.accepted[0] > 1


@slow
@pytest.mark.parametrize("target", [TOY, SIZED], ids=["any size", "a few sizes"])
@pytest.mark.parametrize("chances", [False, True])
def test_wild_proposals(target, chances):
    for seed, highest in enumerate([1.1, 2, 4]):
        cost = specjax.Cost([1, 33], [1, highest])
        state, _ = rounds(target, seed, 3, nodes=11, chances=chances, cost=cost, **ENDLESS)
        assert all(new == NEW[b][: len(new)] for b, new in enumerate(outputs(state.result())))


@slow
def test_a_tree_of_more_than_one_vector(request):
    if request.config.getoption("pallas") == "all":
        pytest.skip("each entry of the mask would be a call to the host: use --pallas=ptx")
    _, (info,) = rounds(TOY, 0, 1, nodes=130, adaptive=False, **ENDLESS)
    assert info.tree.valid[:, 128:].any()


@slow
def test_the_text_ends_at_the_capacity_and_requests_have_their_own_eos():
    def change(state):
        eos = jnp.int32([[-1, -1], [NEW[1][2], -1], [-1, NEW[0][1]]])
        return dataclasses.replace(
            state, requests=dataclasses.replace(state.requests, eos_token_ids=eos)
        )

    state, _ = rounds(TOY, 0, 4, change=change, capacity=8, adaptive=False, **ENDLESS)
    assert state.status.tolist() == [Status.CACHE_FULL, Status.EOS, Status.CACHE_FULL]


SCRIPTED = Scripted.knowing(TEXTS, 0.2, vocab_size=VOCAB, parents=BUSHY)
SAMPLED = {"sampling": Sampling(temperature=0.3, top_p=0.9), "key": np.uint32([0, 1])}
# Any first token, then the one that request 0 wants, and then none.
DEAD_END = Automaton.from_transitions({0: dict.fromkeys(range(99), 1), 1: {NEW[0][1]: 2}}, [2])
GENERATIONS = {
    "greedy": (TOY, Scripted.knowing(TEXTS, vocab_size=VOCAB), {"eos_token_ids": [NEW[1][3]]}),
    "plain": (TOY, None, {}),
    "Recycle": (SIZED, drafters.Recycle(6), {"eos_token_ids": [NEW[1][3]]}),
    "DraftModel": (TOY, drafters.DraftModel(TOY, width=2, depth=2), {"logprobs": 2}),
    "NaN and stops": (poisoned(0, 3), SCRIPTED, {"stop_sequences": [NEW[2][1:4]]}),
    "chains only": (dataclasses.replace(TOY, chains_only=True), SCRIPTED, {}),
    "constrained": (TOY, SCRIPTED, {"constraint": DEAD_END, "eos_token_ids": [127]}),
    "another rule": (TOY, SCRIPTED, SAMPLED | {"rule": rules.Rejection()}),
}


@pytest.mark.parametrize(
    "name", ["greedy", *(pytest.param(name, marks=slow) for name in list(GENERATIONS)[1:])]
)
def test_whole_generations(name):
    target, drafter, options = GENERATIONS[name]
    fused, expected = (
        specjax.generate(
            target, drafter, PROMPTS, max_new_tokens=[7, 5, 6], implementation=name, **options
        )
        for name in ("pallas", "xla")
    )
    assert_same(fused, expected)
    assert expected.lengths.sum() > 6


@slow
def test_propose_then_verify_with_x64():
    with jax.enable_x64(True):
        state = specjax.init(SIZED, SCRIPTED, PROMPTS, max_new_tokens=9, implementation="xla")
        proposed = jax.jit(specjax.propose)(SIZED, SCRIPTED, on("pallas", state))
        fused = jax.jit(specjax.verify)(SIZED, SCRIPTED, *proposed)
        expected = step(SIZED, SCRIPTED, state)
    assert_same(fused, expected)
    chex.assert_trees_all_equal(proposed[1], expected[1].tree)
