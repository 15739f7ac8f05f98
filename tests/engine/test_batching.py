"""Continuous batching."""

import dataclasses
import itertools
import threading

import jax
import numpy as np
import pytest
from support.serving_cases import (
    CAPACITY,
    FOLLOWER,
    OPENER,
    ROWS,
    TOY,
    VOCAB,
    Expected,
    PagedToy,
    alone,
    owned_pages,
    request,
)
from support.toys import decode

import specjax
from specjax import Request, Sampling, Status

pytestmark = pytest.mark.thorough

ROOMY = PagedToy.make(192, 4)


def serve(requests, target=ROOMY, **options):
    return specjax.generate_many(
        target,
        FOLLOWER,
        itertools.chain([OPENER], requests),
        rows=ROWS,
        capacity=CAPACITY,
        logprobs=1,
        **options,
    )


def by_id(completions):
    found = [(c.id, c) for c in completions if c.id != "opener"]
    assert len(dict(found)) == len(found)
    return dict(found)


def essentials(completion):
    scores = completion.logprobs.tolist(), completion.top_tokens.tolist()
    return Expected(completion.tokens, completion.status, *scores)


@pytest.mark.parametrize(("slots", "page_size"), [(192, 4), (48, 1), (57, 3), (64, 64)])
def test_each_output_is_that_of_the_request_alone(slots, page_size):
    target, seeds = PagedToy.make(slots, page_size), np.random.default_rng(slots).permutation(40)
    completions = serve(map(request, seeds.tolist()), target)
    got = {id: essentials(completion) for id, completion in by_id(completions).items()}
    assert got == {seed: alone(seed) for seed in range(40)}
    assert {Status.EOS, Status.STOP, Status.LENGTH} <= {one.status for one in got.values()}
    assert not owned_pages(target, completions._state.cache).any()


def test_nothing_is_compiled_after_the_first_request(caplog):
    assert by_id(serve([Request([1], 5, key=jax.random.key(0))]))
    with jax.log_compiles():
        assert len(by_id(serve(map(request, range(20)), PagedToy.make(48, 3)))) == 20
    assert "Compiling" not in caplog.text


def test_a_reused_row_drafts_as_well_as_a_new_one():
    requests = [Request([seed, 2], 13) for seed in range(8)]
    for completion in by_id(serve(requests)).values():
        assert (completion.rounds, completion.accepted) == (3, 9)


def test_requests_are_read_lazily_and_short_ones_overtake():
    read = []

    def endless():
        yield Request([1], 40, id="long")
        for n in itertools.count():
            read.append(n)
            yield Request([n % VOCAB], 2, id=n)

    completions = serve(endless())
    assert not read
    first = [completion.id for completion in itertools.islice(completions, 7)]
    assert "long" not in first and len(read) <= 7 + ROWS
    assert next(c for c in completions if c.id == "long").tokens == decode(TOY, [1], 40)


@pytest.mark.parametrize("budget", [-1, 0, 1])
def test_requests_that_end_at_once_do_not_stall_the_others(budget):
    requests = itertools.chain([Request([1], 9, id="long")], itertools.repeat(Request([2], budget)))
    assert by_id(itertools.islice(serve(requests), 20))["long"].tokens == decode(TOY, [1], 9)


def test_a_bad_request_gets_an_error_of_its_own():
    bad = {
        "prompt is empty": Request([], 3),
        "prompt must be a list of token ids": Request("hello", 3),
        "prompt[1] must be an id in the vocabulary": Request([1, VOCAB], 3),
        "more than the capacity of 48": Request([1] * 49, 3),
        "max_new_tokens must be from 0": Request([1], -1),
        "max_new_tokens must hold integers": Request([1], None),
        "sampling needs a key": Request([1], 3, sampling=Sampling(1.0)),
        "sampling.top_p must be": Request([1], 3, sampling=Sampling(top_p=0)),
        "key must be a JAX key": Request([1], 3, key=7),
        "stop_sequences[0] is empty": Request([1], 3, stop_sequences=[[]]),
        "constraint needs eos_token_ids": dataclasses.replace(OPENER, id=None, eos_token_ids=()),
        "rule must be the batch's": Request([1], 3, rule=specjax.rules.Rejection()),
        "until must be a function": Request([1], 3, until="."),
        "until raised ZeroDivisionError": Request([1], 3, until=lambda token: 1 / 0),
        "must be a specjax.Request, got dict": {"prompt": [1]},
    }
    requests = [one for wrong in bad.values() for one in (wrong, Request([5], 6))]
    got = by_id(serve(requests))
    for i, message in enumerate(bad):
        failed, good = got[2 * i + 1], got[2 * i + 2]
        assert failed.status == Status.INVALID_INPUT and message in failed.error
        assert (good.tokens, good.error) == (decode(TOY, [5], 6), None)


def test_a_request_too_large_for_the_pool_or_the_capacity_says_so():
    requests = [Request([5], 6, id="a"), Request([1] * 20, 6, id="huge"), Request([5], 6, id="b")]
    got = by_id(serve(requests, PagedToy.make(16, 4)))
    assert got["huge"].error.startswith("OUT_OF_PAGES (") and not got["huge"].tokens
    assert got["a"].tokens == got["b"].tokens == decode(TOY, [5], 6)
    long = by_id(serve([Request([5], 99, id="long")]))["long"]
    assert (long.status, long.tokens) == (Status.CACHE_FULL, decode(TOY, [5], CAPACITY - 1))


def test_a_request_that_runs_or_waits_can_be_cancelled():
    requests = [
        Request([1], 40, id="running"),
        Request([2], 6, id="short"),
        Request([3] * 30, 9, id="waiting"),
        Request([4], 9, id="later"),
    ]
    completions = serve(requests, PagedToy.make(48, 4))
    assert [next(completions).id for _ in range(2)] == ["opener", "short"]
    answers = [completions.cancel(id) for id in ("running", "waiting", "short", "later")]
    assert answers == [True, True, False, False]
    got = by_id(completions)
    assert [got[id].status for id in ("running", "waiting")] == [Status.CANCELLED] * 2
    assert got["running"].tokens == decode(TOY, [1], 9) and not got["waiting"].tokens
    assert got["later"].tokens == decode(TOY, [4], 9)


def test_another_thread_can_cancel_while_nothing_ends():
    def on_token(token):
        thread = threading.Thread(target=completions.cancel, args=["long"])
        thread.start()
        thread.join()

    requests = [Request([1], 40, id="long"), Request([2], 40, id="other", until=on_token)]
    completions = serve(requests, poll_every=2)
    got = by_id(completions)
    assert got["long"].status == Status.CANCELLED and len(got["long"].tokens) <= 9
    assert got["other"].tokens == decode(TOY, [2], 40)


@pytest.mark.parametrize("poll_every", [1, 32])
def test_until_sees_each_token_once_and_ends_the_request(poll_every):
    seen = []
    one = Request([1], 40, id=0, until=lambda token: seen.append(token) or len(seen) == 7)
    completion = by_id(serve([one], poll_every=poll_every))[0]
    assert completion.tokens == seen == decode(TOY, [1], 7)
    assert (completion.status, len(completion.logprobs)) == (Status.STOP, 7)


def test_a_source_may_have_nothing_yet_or_fail():
    done = []

    def source():
        yield Request([1], 30, id="first")
        while "first" not in done:
            yield None
        yield Request([2], 30, id="second")
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        for completion in serve(source(), poll_every=1):
            done.append(completion.id)
    assert done == ["opener", "first", "second"]
