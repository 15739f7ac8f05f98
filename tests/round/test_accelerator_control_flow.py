"""The loops, branches and prefill that a GPU gets, run on the CPU: the output is the same."""

import dataclasses
import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from support.accelerator import tracing_for
from support.serving_cases import GRAMMARS, TOY, VOCAB
from support.toys import Bigram, Scripted, Toy, decode, outputs

import specjax
from specjax import Cost, Request, Sampling, drafters, models
from specjax._engine.generate import decode_loop
from specjax._nn import block_table
from specjax._state.cost import cost_table
from specjax._state.pass_shapes import compiled_shapes
from specjax._util.records import record
from specjax.constraints import Automaton
from specjax.models._decoder import Decoder

pytestmark = pytest.mark.thorough

TESTS = Path(__file__).parents[1]
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [2, 7], list(range(19)), [8] * 7]
BUDGETS = [30, 25, 20, 35]
STEEP = Cost((1, 64), (1.0, 4.0))  # makes several widths worth compiling


@record
class Counting:
    """Counts its passes by width, and hands `commit` an array as wide as the block."""

    toy: Toy

    def init_cache(self, batch, slots):
        return self.toy.init_cache(batch, slots), jnp.zeros(slots, jnp.int32)

    def forward(self, cache, block):
        output, values = self.toy.forward(cache[0], block)
        return output, (values, cache[1].at[block.tokens.shape[1]].add(1), block.tokens)

    def commit(self, cache, block, path, count):
        values, passes, tokens = cache
        values = self.toy.commit(values, block, path, count)
        return jnp.where((tokens == block.tokens).all(), values, 0), passes


@pytest.mark.long
def test_only_the_targets_pass_is_compiled_for_each_width():
    observed = []

    @record
    class Watched(Scripted):
        def observe(self, state, seen):
            observed.extend([] if seen.prompt else [seen.block.tokens.shape[1]])
            return state

    toy, prompts = Toy.make(), PROMPTS[:2]
    plain = [decode(toy, prompt, 100) for prompt in prompts]
    # The drafts are right at first and then all wrong, so the trees shrink.
    texts = [prompt + new[:40] + [0] * 60 for prompt, new in zip(prompts, plain, strict=True)]
    drafter = Watched.knowing(texts, parents=tuple(range(-1, 15)))
    with tracing_for("gpu"):
        state = specjax.init(Counting(toy), drafter, prompts, max_new_tokens=100, cost=STEEP)
        step = jax.jit(specjax.step)
        while state.running.any():
            state, _ = step(Counting(toy), drafter, state)
    assert outputs(state.result()) == plain
    assert [shape.width for shape in state.tree_budget.shapes] == [1, 4, 16]
    assert state.cache[1][np.array([1, 4, 16])].all()
    assert observed == [16]


@pytest.mark.parametrize(("batch", "widths"), [(1, (28,)), (8, (4, 16)), (256, (1,))])
def test_a_width_is_compiled_only_if_it_can_be_much_faster(batch, widths):
    target = Toy.make(skips_padding=False)
    with tracing_for("gpu"):
        costs = cost_table(Cost((1, 16, 64, 128, 256), (1.0, 1.05, 1.15, 1.4, 2.4)), target)
        assert compiled_shapes(target, costs, batch, 28) == tuple((w, w) for w in widths)


def test_a_batch_that_is_too_large_for_drafts_does_not_make_them():
    @record
    class Unasked(Scripted):
        def propose(self, state, context):
            raise AssertionError

    toy, drafter = Toy.make(skips_padding=False), Unasked.knowing(PROMPTS)
    with tracing_for("gpu"):
        options = {"max_new_tokens": 5, "cost": Cost((1, 2), (1.0, 2.0))}
        result = specjax.generate(toy, drafter, PROMPTS, **options)
    assert outputs(result) == [decode(toy, prompt, 5) for prompt in PROMPTS]


@pytest.mark.long
def test_a_loop_of_fixed_length_gives_the_same_drafts():
    target, drafter = Bigram(TOY.table[:VOCAB]), drafters.Recycle(6)

    def generate():
        options = {"sampling": Sampling([0.0, 1.0, 0.0, 0.5]), "key": jax.random.key(1)}
        options |= {"constraint": [None, None, *GRAMMARS], "eos_token_ids": [0]}
        return specjax.generate(
            target, drafter, PROMPTS, max_new_tokens=BUDGETS, adaptive=False, **options
        )

    expected = generate()
    with tracing_for("gpu"):
        result = generate()
    assert outputs(result) == outputs(expected)
    assert result.accepted.tolist() == expected.accepted.tolist()
    assert result.accepted.sum() > 8


@pytest.mark.long
def test_the_engine_tests_for_the_end_once_in_four_rounds():
    target = Counting(Toy.make())
    with tracing_for("gpu"):
        request = Request([1, 2], 6)
        completions = specjax.generate_many(target, None, [request], rows=1, capacity=16)
        assert next(completions).tokens == decode(target.toy, [1, 2], 6)
    assert completions._state.cache[1][1] == 8  # of which five were needed


def test_a_short_pool_grants_pages_in_order_and_none_twice():
    table = jnp.full((4, 9), -1).at[3, :2].set(jnp.array([5, 1]))
    with tracing_for("gpu"):
        table, granted = block_table.resize(table, jnp.array([9, 4, 3, 2]), 8, "xla")
    assert granted.tolist() == [False, True, False, True]
    assert [row[row >= 0].tolist() for row in np.array(table)] == [[], [0, 2, 3, 4], [], [5, 1]]


@functools.cache
def load(folder):
    return models.from_pretrained(TESTS / folder, dtype="float32", implementation="xla")


def while_loops(jaxpr):
    """How many a GPU would run. A loop of fixed length is a `scan`."""
    total = 0
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [inner[platforms.index(None)]]
        total += (equation.primitive.name == "while") + sum(map(while_loops, inner))
    return total


def test_generate_with_draft_models_a_constraint_and_two_widths_has_only_its_own_loop():
    target, tree = load("drafters/golden/qwen3_5"), {"width": 1, "depth": 3}
    head = drafters.from_pretrained(TESTS / "drafters" / "golden" / "qwen3_5", target, **tree)
    drafter = drafters.Merge(head, drafters.DraftModel(target, **tree), nodes=4)
    options = {"constraint": Automaton.from_transitions({0: {1: 0}}, [0]), "eos_token_ids": [2]}
    options |= {"cost": Cost((1, 4, 5), (1.0, 1.5, 9.0)), "max_new_tokens": 9, "logprobs": 1}
    with tracing_for("gpu"):
        init = functools.partial(specjax.init, prompts=[[1, 2]], implementation="xla", **options)
        state = jax.eval_shape(init, target, drafter)
        assert len(state.tree_budget.shapes) == 2
        assert while_loops(decode_loop.trace(target, drafter, state).jaxpr) == 1


def llama_with_recycle():
    return load("models/golden/llama"), drafters.Merge(drafters.Recycle(4), drafters.Lookup(3))


def paged_hybrid_with_heads():
    target, llama = load("drafters/golden/qwen3_5"), load("drafters/golden/llama")
    folder, tree = TESTS / "drafters" / "golden", {"width": 1, "depth": 2}
    return target.paged(pages=40, page_size=4), drafters.Merge(
        drafters.from_pretrained(folder / "qwen3_5", target, **tree),
        drafters.from_pretrained(folder / "dflash_options", llama, taps=[0, 1, 2], **tree),
        drafters.DraftModel(llama, **tree),
    )


@pytest.mark.long
@pytest.mark.parametrize("pair", [llama_with_recycle, paged_hybrid_with_heads])
def test_admitting_a_request_runs_it_alone_and_leaves_the_same_state(pair, monkeypatch):
    target, drafter = pair()
    shapes, forward = set(), Decoder.forward

    def noting(self, cache, block):
        shapes.add(block.tokens.shape)
        return forward(self, cache, block)

    def admit_two(state):
        for row, prompt in (2, PROMPTS[2] * 4), (0, PROMPTS[0]):
            request = Request(prompt, 9, sampling=Sampling(1.0), key=jax.random.key(row))
            state = specjax.admit(target, drafter, state, row, request)
        return state

    monkeypatch.setattr(Decoder, "forward", noting)
    with tracing_for("gpu"):
        # At this capacity one row's chunk is as wide as the batch's, so the two can be compared.
        empty = specjax.init_rows(target, drafter, 16, capacity=256, adaptive=False)
        shapes.clear()
        by_row = admit_two(empty)
        assert (1, 64) in shapes
        assert {rows for rows, _ in shapes} == {1}
        # A drafter that states nothing is shown the whole batch.
        monkeypatch.delattr(drafters.Merge, "_separable_rows")
        together = admit_two(empty)
        assert (16, 64) in shapes

    assert by_row.lengths.tolist() == [12, 0, 77] + [0] * 13
    chex.assert_trees_all_close(*map(what_is_live, (by_row, together)), atol=1e-4)


def what_is_live(state):
    """Without the slots past each request's text, in which padding leaves anything."""

    def cut(leaf):
        if leaf.ndim != 6 or len(leaf) == 1:
            return leaf
        live = np.arange(leaf.shape[4])[None] < np.array(state.progress.committed)[:, None]
        return np.where(live[:, None, None, None, :, None], leaf, 0)

    return jax.tree.map(cut, dataclasses.replace(state, requests=None))
