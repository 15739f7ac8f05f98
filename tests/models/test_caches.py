"""Pages and windows change where keys are kept, and nothing that is computed."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.dirty import after_nan
from support.toys import BUSHY, Scripted, outputs

import specjax
from specjax import Block, drafters, models
from specjax._nn import kv_cache
from specjax._nn.kv_cache import RING_BLOCK
from specjax._targets import chain

pytestmark = pytest.mark.thorough

GOLDEN = Path(__file__).parent / "golden"
HYBRID = "../golden_hybrid/qwen3_5_moe"
LENGTH, BATCH = 1024, 3
PATHS = [], [0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 5, 6], [0, 2, 5, 7]  # of BUSHY


@functools.cache
def load(name, implementation="ffi"):
    return models.from_pretrained(GOLDEN / name, dtype="float32", implementation=implementation)


@jax.jit
def one_pass(model, text):
    """Logits [LENGTH, V] from a single block, in a cache that is dense and does not wrap."""
    block = chain(text[None], jnp.zeros(1, jnp.int32), jnp.full(1, LENGTH, jnp.int32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache, "RING_BLOCK", LENGTH)
        return model.forward(model.init_cache(1, LENGTH), block)[0].logits[0]


@functools.partial(jax.jit, static_argnums=1)
def dirty_cache(model, batch):
    return after_nan(model.init_cache(batch, LENGTH))


@functools.partial(jax.jit, donate_argnums=1)
def advance(model, cache, tokens, parents, start, path, count):
    block = Block.from_tree(tokens, parents, start)
    if model.reserve is not None:
        cache, _ = model.reserve(cache, start + tokens.shape[1])
    output, cache = model.forward(cache, block)
    return output.logits, model.commit(cache, block, path, count)


@pytest.mark.parametrize(
    ("name", "page_size", "implementation"),
    [
        ("gemma3", None, "ffi"),
        ("gemma3", 1, "ffi"),
        ("mistral", 4, "xla"),
        ("mistral", None, "xla"),
        ("mistral", 64, "ffi"),
        *(
            pytest.param(name, page_size, "ffi", marks=pytest.mark.long)
            for name in ("smollm3", "ministral3_vision", "qwen3_moe", "granitemoe", HYBRID)
            for page_size in (None, 4)
        ),
        pytest.param("qwen3_moe", 4, "xla", marks=pytest.mark.long),
    ],
)
def test_200_rounds_of_mixed_acceptance_give_the_logits_of_one_pass(
    name, page_size, implementation
):
    """Pages change hands and start out as NaN. On ffi not one bit may differ."""
    model, rng = load(name, implementation), np.random.default_rng(0)
    text = rng.integers(0, model.vocab_size, (BATCH, LENGTH), np.int32)
    expected = [np.asarray(one_pass(load(name), row)) for row in text]
    if page_size:
        model = model.paged(pages=2000 // page_size, page_size=page_size)
    cache, start = dirty_cache(model, BATCH), np.zeros(BATCH, np.int32)
    parents = np.array([BUSHY] * BATCH, np.int32)
    for turn in range(200):
        if turn in (30, 120):
            start[1] = 0  # a new request in a used row
        paths = [PATHS[i] for i in rng.integers(len(PATHS), size=BATCH)]
        tokens = rng.integers(0, model.vocab_size, parents.shape, np.int32)
        for b, path in enumerate(paths):
            tokens[b, path] = text[b, start[b] : start[b] + len(path)]
        padded = np.array([path + [-1] * (4 - len(path)) for path in paths], np.int32)
        count = np.array([len(path) for path in paths], np.int32)
        logits, cache = advance(model, cache, tokens, parents, start, padded, count)
        for b, (row, path) in enumerate(zip(np.asarray(logits), paths, strict=True)):
            wanted = expected[b][start[b] : start[b] + len(path)]
            assert abs(row[path] - wanted).max(initial=0) <= (
                1e-4 if implementation == "xla" else 0
            )
        start = start + count
    assert start.max() > 3 * RING_BLOCK
    if page_size:
        for part in (part for part in cache if isinstance(part, kv_cache.KvCache)):
            owned = np.asarray(part.table)[np.asarray(part.table) >= 0]
            assert len(set(owned)) == len(owned)


def test_a_ring_survives_the_rejection_of_the_widest_block():
    model = load("mistral")
    text = np.random.default_rng(1).integers(0, model.vocab_size, LENGTH, np.int32)
    expected, cache, start = np.asarray(one_pass(model, text)), dirty_cache(model, 1), 0
    node = np.arange(model.max_block, dtype=np.int32)[None]
    for count in (6, 0, 1, 128, 0, 127, 1, 128, 0):
        tokens = text[start + node]
        logits, cache = advance(
            model, cache, tokens, node - 1, np.int32([start]), node, np.int32([count])
        )
        np.testing.assert_array_equal(logits, expected[start + node])
        start += count
    wider = np.zeros((1, model.max_block + 1), np.int32)
    with pytest.raises(ValueError, match="at most 128 nodes"):
        advance(model, cache, wider, wider - 1, np.int32([0]), node, np.int32([0]))


def test_a_window_bounds_its_cache_whatever_the_context():
    def slots(model, context):
        cache = jax.eval_shape(lambda: model.init_cache(2, context))
        return {part.window: len(part.kv) * part.kv.shape[4] for part in cache}

    gemma, ring = load("gemma3"), 6 - 1 + RING_BLOCK
    assert slots(gemma, 50) == {6: 100, None: 100}
    assert slots(gemma, 10**6) == {6: 2 * ring, None: 2 * 10**6}
    assert slots(gemma.paged(pages=10**6, page_size=1), 10**6) == {6: 2 * ring, None: 10**6}


def test_a_refused_request_keeps_its_pages_in_every_pool():
    model = load("gemma3").paged(pages=5, page_size=64)
    cache, reserve = dirty_cache(model, BATCH), jax.jit(model.reserve)
    for slots, granted, full, ring in [
        ([200, 65, 64], [True, False, True], [4, 0, 1], [3, 0, 1]),
        ([256, 1, 65], [True, False, False], [4, 0, 1], [3, 0, 1]),
        ([1, 129, 65], [True, True, False], [1, 3, 1], [1, 3, 1]),
        ([0, -5, 0], [True] * 3, [0] * 3, [0] * 3),
    ]:
        cache, got = reserve(cache, np.int32(slots))
        assert got.tolist() == granted
        assert [(np.asarray(part.table) >= 0).sum(1).tolist() for part in cache] == [ring, full]


def test_paged_shares_the_weights_and_leaves_the_model_dense():
    dense = load("mistral")
    paged = dense.paged(pages=3)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (dense, paged)), strict=True))
    assert dense.reserve is None
    assert [part.pages for part in paged.init_cache(1, 100)] == [3]


@pytest.mark.parametrize(
    ("sizes", "named"),
    [
        ({"pages": 0}, "pages"),
        ({"pages": 2.5}, "pages"),
        ({"pages": 2**30}, "pages"),
        ({"pages": 1, "page_size": 0}, "page_size"),
    ],
)
def test_paged_refuses_bad_sizes(sizes, named):
    with pytest.raises((ValueError, TypeError), match=f"^{named} must"):
        load("mistral").paged(**sizes)


def decode_plainly(model, prompts, length):
    """A token a pass. Left without a frequency penalty, a tiny model soon repeats one token."""
    texts, said = [list(prompt) for prompt in prompts], np.zeros((BATCH, model.vocab_size), "f")
    cache, root = dirty_cache(model, BATCH), np.full((BATCH, len(BUSHY)), -1, np.int32)
    path, one = np.zeros((BATCH, 4), np.int32), np.ones(BATCH, np.int32)
    for start in range(length - 1):
        tokens = np.int32([[text[start]] * len(BUSHY) for text in texts])
        logits, cache = advance(model, cache, tokens, root, start * one, path, one)
        for b, token in enumerate((np.asarray(logits)[:, 0] - said).argmax(1)):
            if len(texts[b]) == start + 1:
                texts[b].append(token)
                said[b, token] += 1
    return texts


@pytest.mark.long
@pytest.mark.parametrize(("name", "paged"), [("gemma3", True), ("mistral", False)])
def test_speculation_gives_plain_decodings_tokens_far_past_the_window(name, paged):
    model, prompts = load(name), [[3, 1, 4, 1, 5] * 30, [9], [2, 7] * 4]
    texts = decode_plainly(model, prompts, 850)
    plain = [text[len(prompt) :][:700] for prompt, text in zip(prompts, texts, strict=True)]
    options = {"max_new_tokens": 700, "eos_token_ids": ()}
    options["sampling"] = specjax.Sampling(frequency_penalty=1.0)
    drafter = Scripted.knowing(
        texts, 0.3, vocab_size=model.vocab_size, capacity=LENGTH, parents=BUSHY
    )
    target = model.paged(pages=400, page_size=3) if paged else model  # too few for all three
    result = specjax.generate(target, drafter, prompts, **options, adaptive=False)
    assert outputs(result) == plain
    assert ((result.rounds > 200) & (result.rounds < 400)).all()


def test_tuning_and_warming_up_take_pages_of_their_own():
    dense, recycle = load("mistral"), drafters.Recycle(4)
    paged = dense.paged(pages=4, page_size=32)
    few, all_at_once = (np.asarray(recycle.warm_up(model).table) for model in (paged, dense))
    np.testing.assert_array_equal(few.any(-1), all_at_once.any(-1))
    # Where two ids share a bucket, the order of learning decides which one stays.
    assert (few != all_at_once).any(-1).sum() < 0.1 * few.any(-1).sum()
    assert specjax.tune(paged, context=0).nodes[-1] == 128
    with pytest.raises(ValueError, match="pool must hold 129 tokens"):
        specjax.tune(paged, context=1)
