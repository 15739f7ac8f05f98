"""`score` gives what a target without a cache would, and runs a shared prefix once."""

from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.accelerator import tracing_for
from support.scoring import assert_scores, branching_texts
from support.serving_cases import TOY, VOCAB, PagedToy
from support.toys import Bigram, Toy, mixed

import specjax
from specjax import models
from specjax._engine import score_passes
from specjax._engine.score_plan import Trie, plan
from specjax._util.records import record

MODELS = Path(__file__).parents[1] / "models"
PASSES = []


def toy_logits(toy):
    def logits_of(text):
        totals = np.cumsum(mixed(np.array(text[:-1]), np.arange(len(text) - 1)))
        return np.asarray(toy.table)[totals % len(toy.table)]

    return logits_of


@record
class Counted(Toy):
    """Notes how many nodes each pass runs."""

    def forward(self, cache, block):
        jax.debug.callback(lambda count: PASSES.append(int(count)), block.valid.sum())
        return Toy.forward(self, cache, block)


class Sum(NamedTuple):
    """The toy as a recurrence, which cannot be rewound."""

    table: Any
    max_block = 8

    def step(self, total, x):
        return total + x, total + x

    def init_cache(self, batch, slots):
        return jnp.full(batch, 77, jnp.int32)

    def forward(self, total, block):
        x = mixed(block.tokens, block.positions)
        totals = specjax.scan_tree(self.step, total, x, block)
        return specjax.Output(self.table[totals % len(self.table)]), (total, x)

    def commit(self, cache, block, path, count):
        return specjax.scan_path(self.step, *cache, block, path, count)


COUNTED = Counted(TOY.table)


def counted(texts):
    PASSES.clear()
    assert_scores(specjax.score(COUNTED, texts), texts, toy_logits(TOY))
    jax.effects_barrier()
    return list(PASSES)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "target",
    [
        Toy(TOY.table, max_block=8, max_context=40),
        Toy(TOY.table, max_block=8, max_context=40, chains_only=True),
        Toy(TOY.table, max_block=1),
        Sum(TOY.table),
        PagedToy.make(39, 3),  # just enough for the longest text, whose last token is not run
    ],
    ids=["trees", "chains", "one node", "recurrent", "paged"],
)
def test_texts_with_nested_forks_get_the_scores_of_numpy(target):
    for seed in range(6):
        texts = branching_texts(np.random.default_rng(seed), 14, 40, VOCAB)
        assert_scores(specjax.score(target, texts, logprobs=2), texts, toy_logits(TOY))


@pytest.mark.parametrize("trees", [True, False])
@pytest.mark.parametrize("width", [1, 2, 5, 32])
def test_every_step_of_a_plan_finds_its_prefix_committed(width, trees):
    """With a list for a cache. Only a step's root may run twice, and few copies are kept."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        texts = branching_texts(rng, 32, 60, 3)
        trie, seen = Trie([np.array(text, np.int32) for text in texts]), set()
        for job in plan(trie, width, trees):
            cache, copies = [], {}
            for step in job:
                cache = cache if step.restore is None else copies[step.restore]
                start = trie.depths[step.nodes[0]]
                assert start in (0, len(cache)) and len(step.nodes) <= width
                prefixes, last = {trie.parents[step.nodes[0]]: tuple(cache[:start])}, None
                for node in step.nodes:
                    assert trees or last in (None, trie.parents[node])
                    prefixes[node], last = (*prefixes[trie.parents[node]], trie.tokens[node]), node
                    assert node == step.nodes[0] or prefixes[node] not in seen
                    seen.add(prefixes[node])
                cache = cache[:start] + [trie.tokens[step.nodes[i]] for i in step.path]
                if step.save is not None:
                    copies[step.save] = cache
            assert len(copies) <= 5
        assert seen == {tuple(text[:n]) for text in texts for n in range(1, len(text))}


def test_short_choices_ride_with_the_end_of_their_question():
    question = np.random.default_rng(0).integers(VOCAB, size=300).tolist()
    assert counted([[*question, i, 1, 2, 3] for i in range(4)]) == [128, 128, 44 + 4 * 3]


def test_long_choices_in_any_order_run_their_question_once():
    rng = np.random.default_rng(1)
    shots, *tails = rng.integers(VOCAB, size=(3, 100)).tolist()
    questions = [[*shots, i, *tail] for i, tail in enumerate(tails)]
    texts = [[*question, i, *[5] * 200] for i in range(3) for question in questions]
    distinct = 100 + 2 * 101 + 6 * 200
    assert distinct <= sum(counted(texts)) <= distinct + 2 + 6  # each branch runs its fork again


def test_repeated_texts_and_prefixes_cost_nothing():
    assert counted([[1, 2, 3, 4], [1, 2], [1, 2, 3, 4], [1]]) == [3]
    assert counted([[1], [2]]) == []


def test_a_node_may_have_more_children_than_a_block_has_nodes():
    texts = [[3, i, j] for i in range(VOCAB) for j in range(VOCAB)]
    assert len(texts) > 128 and counted(texts) == [1 + VOCAB]


def test_short_texts_with_nothing_in_common_run_side_by_side():
    texts = [[i, *[3] * (9 if i < 16 else 40)] for i in range(20)]
    assert counted(texts) == [16 * 9, 4 * 40]


@pytest.mark.thorough
def test_calls_of_other_sizes_compile_nothing(caplog):
    rng = np.random.default_rng(2)
    target = Toy(TOY.table, max_block=8, max_context=40)
    specjax.score(target, branching_texts(rng, 60, 40, VOCAB), logprobs=2)
    specjax.score(target, [[i, 1] for i in range(16)], logprobs=2)
    specjax.score(target, [[i, 1] for i in range(4)], logprobs=2)
    with jax.log_compiles():
        for count, longest in (1, 2), (3, 17), (9, 33), (50, 40):
            specjax.score(target, branching_texts(rng, count, longest, VOCAB), logprobs=2)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_an_array_with_lengths_is_read_like_lists():
    array = jnp.array([[1, 2, 3, -7], [4, 5, 99, 99]])
    scores = specjax.score(COUNTED, array, lengths=[3, 2])
    chex.assert_trees_all_equal(scores, specjax.score(COUNTED, [[1, 2, 3], [4, 5]]))
    assert scores.top_tokens is None and scores.top_logprobs is None


def test_a_tie_goes_to_the_lowest_id_and_a_banned_token_is_no_alternative():
    table = jnp.array([[0.0, 0.0, -jnp.inf]] * 3)
    scores = specjax.score(Bigram(table), [[2, 0, 1, 2]], logprobs=3)
    np.testing.assert_allclose(scores.logprobs[0], [0, np.log(0.5), np.log(0.5), -np.inf], 1e-6)
    assert scores.is_greedy[0].tolist() == [False, True, False, False]
    assert scores.top_tokens[0, 1].tolist() == [0, 1, -1]


@record
class Leaky(Toy):
    """Token 0 gives NaN to its whole block, as it does where a mask is a product."""

    def forward(self, cache, block):
        output, cache = Toy.forward(self, cache, block)
        poisoned = (block.valid & (block.tokens == 0)).any()
        return specjax.Output(jnp.where(poisoned, jnp.nan, output.logits)), cache


def test_a_nan_stays_in_its_own_text():
    texts = [[1, 2, 3, 4], [1, 2, 0, 4]]
    scores = specjax.score(Leaky(TOY.table), texts)
    assert np.isnan(scores.logprobs[1, 1:]).all() and not scores.is_greedy[1].any()
    first = jax.tree.map(lambda field: field[:1], scores)
    assert_scores(first, texts[:1], toy_logits(TOY))


@pytest.mark.thorough
def test_the_code_for_an_accelerator_gives_the_same_scores(monkeypatch):
    monkeypatch.setattr(score_passes, "looping_on_cpu", lambda _, loop, at_once: at_once())
    texts = branching_texts(np.random.default_rng(3), 14, 300, VOCAB)
    with tracing_for("tpu"):
        scores = specjax.score(Toy(TOY.table), texts, logprobs=2, implementation="xla")
    assert_scores(scores, texts, toy_logits(TOY))


@pytest.mark.thorough
def test_an_adapter_gets_the_scores_of_its_function():
    def apply(table, tokens):
        return table[jnp.cumsum(mixed(tokens, jnp.arange(tokens.shape[1])[None]), 1) % len(table)]

    texts = branching_texts(np.random.default_rng(4), 10, 200, VOCAB)
    target = models.from_function(apply, TOY.table, max_context=200)
    assert_scores(specjax.score(target, texts), texts, toy_logits(TOY))


@pytest.mark.long
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "implementation"), [("golden/gemma3", "ffi"), ("golden_hybrid/qwen3_5", "xla")]
)
def test_built_in_models_get_the_scores_of_transformers(name, implementation):
    """Each text is the golden one up to a fork. Its pool is too small, and goes unused."""
    model = models.from_pretrained(MODELS / name, dtype="float32", implementation=implementation)
    golden = np.load(MODELS / name / "expected.npz")
    tokens, logits = golden["tokens"][0].tolist(), golden["logits"][0]
    texts = [tokens] + [[*tokens[:n], 1] for n in range(1, len(tokens), 3)]
    scores = specjax.score(model.paged(pages=1, page_size=2), texts)
    assert_scores(scores, texts, lambda text: logits[: len(text) - 1], atol=2e-4)


@pytest.mark.long
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["golden/gemma3", "golden_hybrid/qwen3_5"])
def test_on_ffi_every_bit_agrees_with_generate(name):
    """The samples fork after their prompt, and the long ones outrun a block and the window."""
    model = models.from_pretrained(MODELS / name, max_context=256)
    prompt, budgets = [3, 1, 4, 1, 5, 9, 2, 6] * 3, [200, 9, 180, 5]
    result = specjax.generate(
        model,
        None,
        [prompt] * 4,
        max_new_tokens=budgets,
        eos_token_ids=(),
        sampling=specjax.Sampling(temperature=3.0),
        key=jax.random.key(0),
        logprobs=2,
    )
    result = jax.device_get(result)
    texts = [prompt + row[:n].tolist() for row, n in zip(result.tokens, budgets, strict=True)]
    scores = specjax.score(model, texts, logprobs=2)
    for field in "logprobs", "top_tokens", "top_logprobs":
        np.testing.assert_array_equal(getattr(scores, field)[:, 24:], getattr(result, field))


@pytest.mark.long
@pytest.mark.thorough
def test_a_pass_updates_its_cache_in_place_and_holds_one_block_of_logits(implementation):
    model = models.from_pretrained(MODELS / "golden/llama", implementation=implementation)
    slots, width = 1 << 18, 4
    cache = jax.eval_shape(lambda: score_passes._init_cache(model, 1, slots))
    nodes = np.zeros((1, width), np.int32)
    tree = score_passes._Tree(nodes, nodes, nodes == 0, nodes[:, 0], nodes)
    memory = score_passes._run_tree.lower(model, cache, tree, None).compile().memory_analysis()
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
    assert memory.alias_size_in_bytes >= size > 2 * memory.temp_size_in_bytes
    assert memory.output_size_in_bytes - size < 2 * width * model.vocab_size * 4


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        ("Hello", {}, TypeError, "texts must be lists of token ids, got str"),
        (["Hello"], {}, TypeError, r"texts\[0\] must hold integers"),
        ([1, 2], {}, ValueError, r"texts\[0\] must have shape \[L\]"),
        ([], {}, ValueError, "at least one text"),
        ([[1], []], {}, ValueError, r"texts\[1\] is empty"),
        ([[1], [2, VOCAB]], {}, ValueError, r"texts\[1\]\[1\] must be an id in the vocabulary"),
        ([[1] * 41], {}, ValueError, "41 tokens, more than the model's context of 40"),
        ([[1, 2]], {"lengths": [3]}, ValueError, r"lengths\[0\] must be from 1 to 2, got 3"),
        ([[1, 2]], {"lengths": [1, 1]}, ValueError, r"lengths must have shape \[B=1\]"),
        ([[1, 2]], {"logprobs": VOCAB + 1}, ValueError, "logprobs must be from 0 to"),
        ([[1, 2]], {"implementation": "cuda"}, ValueError, "implementation"),
    ],
)
def test_bad_arguments_are_named(texts, options, error, message):
    with pytest.raises(error, match=message):
        specjax.score(Toy(TOY.table, max_block=8, max_context=40), texts, **options)


def test_a_pool_that_is_too_small_is_reported():
    with pytest.raises(ValueError, match=r"at least 16 slots.*more pages"):
        specjax.score(PagedToy.make(12, 3), [[1] * 30])


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax.jit(lambda: specjax.score(TOY, [[1, 2]]))(),
        lambda: jax.vmap(lambda texts: specjax.score(TOY, texts))(jnp.ones((1, 1, 2), jnp.int32)),
        lambda: jax.grad(lambda toy: specjax.score(toy, [[1, 2]]).logprobs.sum())(TOY),
    ],
    ids=["jit", "vmap", "grad"],
)
def test_transformations_are_refused(call):
    with pytest.raises(TypeError, match="cannot run under jit, vmap or grad"):
        call()
