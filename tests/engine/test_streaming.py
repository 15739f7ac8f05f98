"""`generate_many(stream=True)`: partial completions, and rounds in the middle of a prefill."""

import itertools

import jax
import numpy as np
import pytest
from support import prefixes
from support.serving_cases import (
    CAPACITY,
    FOLLOWER,
    OPENER,
    ROWS,
    TOY,
    Expected,
    PagedToy,
    alone,
    owned_pages,
    request,
)
from support.toys import decode

import specjax
from specjax import Request, Sampling, Status, drafters
from specjax._cli._decoder import compilations
from specjax._engine import continuous_batching

pytestmark = pytest.mark.thorough

LONG = list(range(20)) * 2  # five of the toy's chunks


@pytest.fixture(autouse=True)
def one_chunk_at_a_time(monkeypatch):
    """As with a real model, whose chunk fills a slice of time."""
    monkeypatch.setattr(continuous_batching, "time_slices", lambda: itertools.repeat(1))
    monkeypatch.setattr(continuous_batching, "_SLICES_PER_ROUND", 1)


def stream(target, requests):
    options = {"rows": ROWS, "capacity": CAPACITY, "logprobs": 1, "poll_every": 1, "stream": True}
    return specjax.generate_many(target, FOLLOWER, itertools.chain([OPENER], requests), **options)


@pytest.mark.parametrize(("slots", "page_size"), [(192, 4), (48, 1), (57, 3)])
def test_partial_completions_grow_into_the_output_alone(slots, page_size):
    target, latest = PagedToy.make(slots, page_size), {}
    completions = stream(target, map(request, range(40)))
    for completion in filter(lambda completion: completion.id != "opener", completions):
        expected, length = alone(completion.id), len(completion.tokens)
        scores = completion.logprobs.tolist(), completion.top_tokens.tolist()
        if completion.status == Status.RUNNING:
            # The first token comes by itself.
            before = len(latest[completion.id].tokens) if completion.id in latest else 0
            assert length > before if before else length == 1
            assert completion.tokens == expected.tokens[:length]
            assert scores[0] == expected.logprobs[:length]
        latest[completion.id] = Expected(completion.tokens, completion.status, *scores)
    assert latest == {seed: alone(seed) for seed in range(40)}
    assert not owned_pages(target, completions._state.cache).any()


@pytest.mark.parametrize("slots", [192, 50], ids=["roomy", "too few pages to go on"])
def test_others_decode_during_a_long_prefill_which_is_never_preempted(slots, monkeypatch):
    # The room that admission leaves would outlast so short a prefill.
    monkeypatch.setattr(continuous_batching.Completions, "_has_room", lambda *_: True)
    completions = stream(PagedToy.make(slots, 1), [Request([1], 40), Request(LONG, 8)])
    events = [event for event in completions if event.id != "opener"]
    ids = [event.id for event in events]
    assert ids.index(2) >= 4
    last = {event.id: event for event in events}
    assert [last[1].tokens, last[2].tokens] == [decode(TOY, [1], 40), decode(TOY, LONG, 8)]
    assert last[2].accepted == 5  # Its drafter saw each token once.


def test_a_request_can_be_cancelled_in_its_prefill():
    target = PagedToy.make(192, 4)
    completions = stream(target, [Request([1], 40), Request(LONG, 8, id="long")])
    next(completion for completion in completions if completion.id == 1)
    assert completions.cancel("long")
    (long,) = (completion for completion in completions if completion.id == "long")
    assert (long.status, long.tokens) == (Status.CANCELLED, [])
    assert not owned_pages(target, completions._state.cache).any()


@pytest.mark.long
@pytest.mark.parametrize(("name", "pages"), [("llama", 40), ("qwen3_5", 64)])
def test_shared_prefixes_survive_pauses_and_cancelling(name, pages):
    model, random, count = prefixes.load(name), np.random.default_rng(0), 24
    stems = [prefixes.random_text(seed, 100) for seed in range(4)]
    # A recurrent model reuses only the whole of an earlier prompt.
    prompts = [
        stems[i % 4][: random.integers(40, 100)] + prefixes.random_text(i, 5 * (i % 3 == 0))
        for i in range(count)
    ]
    options = {"sampling": Sampling(1.0), "eos_token_ids": ()}
    requests = [Request(p, 16, key=jax.random.key(i), **options) for i, p in enumerate(prompts)]
    completions = specjax.generate_many(
        model.paged(pages=pages, page_size=4),
        drafters.Lookup(4),
        itertools.chain.from_iterable([each, None] for each in requests),
        rows=8,
        capacity=prefixes.CAPACITY,
        poll_every=1,
        stream=True,
    )
    last, pauses = {}, 0
    for completion in completions:
        last[completion.id], pauses = completion, pauses + bool(completions._prefilling)
        if random.random() < 0.15:
            completions.cancel(completion.id + 1)
    assert pauses and any(completion.cached_tokens for completion in last.values())
    assert {completion.status for completion in last.values()} == {Status.LENGTH, Status.CANCELLED}
    for i, prompt in enumerate(prompts):
        tokens, _ = prefixes.own_draws(model, prompt, jax.random.key(i), 16)
        assert (
            last[i].tokens
            == tokens[: 16 if last[i].status == Status.LENGTH else len(last[i].tokens)]
        )


@pytest.mark.parametrize(("fitting", "expected"), [(1, [1, 1, 1]), (3, [1, 3, 3]), (99, [1, 5, 5])])
def test_a_look_follows_as_many_rounds_as_fit_a_slice_of_time(monkeypatch, fitting, expected):
    monkeypatch.setattr(continuous_batching, "turns_per_slice", lambda *_: fitting)
    options = {"rows": 1, "capacity": CAPACITY, "poll_every": 5, "stream": True}
    completions = specjax.generate_many(TOY, None, [Request([1], 20)], **options)
    lengths = [len(completion.tokens) for completion in completions]
    assert np.diff(lengths)[:3].tolist() == expected and lengths[-1] == 20


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_longer_text_compiles_no_program_for_its_snapshot(name):
    model, key = prefixes.load(name), jax.random.key(0)
    first = prefixes.random_text(0, 90)
    second = first + prefixes.own_draws(model, first, key, 3)[0] + [1, 2]
    options = {"sampling": Sampling(1.0), "key": key, "eos_token_ids": ()}
    completions = specjax.generate_many(
        model.paged(pages=64, page_size=4),
        None,
        [Request(prompt, 3, **options) for prompt in ([1, 2], first, second)],
        rows=1,
        capacity=prefixes.CAPACITY,
        stream=True,
    )
    finished = (each for each in completions if each.status != Status.RUNNING)
    next(finished)
    with compilations() as compiled:
        *_, last = finished
    assert not compiled and last.cached_tokens == 92
    assert last.tokens == prefixes.own_draws(model, second, key, 3)[0]
