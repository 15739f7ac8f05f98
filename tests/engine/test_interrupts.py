"""Ctrl-C stops decoding soon, and loses nothing."""

import contextlib
import dataclasses
import itertools
import queue
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.interrupts import finish_despite, lines_run, press_ctrl_c, raise_at_once
from support.serving_cases import (
    CAPACITY,
    FOLLOWER,
    OPENER,
    ROWS,
    TOY,
    PagedToy,
    alone,
    owned_pages,
    request,
)
from support.toys import Bigram, counting, decode

import specjax
from specjax import Request
from specjax._engine import continuous_batching, generate, request_source
from specjax._util import signals
from specjax._util.records import record

pytestmark = pytest.mark.usefixtures("ctrl_c")

TIGHT = PagedToy.make(57, 3)  # so that requests wait for pages, and are preempted
REQUESTS = [OPENER, Request([], 3, id="bad"), *map(request, range(10))]


def serve(requests):
    options = {"rows": ROWS, "capacity": CAPACITY, "logprobs": 1, "poll_every": 3}
    return specjax.generate_many(TIGHT, FOLLOWER, requests, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("interrupt", [press_ctrl_c, raise_at_once])
@pytest.mark.long
def test_every_request_completes_once_wherever_generate_many_is_interrupted(interrupt):
    """A signal can be held back. An exception cannot, and may cost the whole state."""
    is_signal, seen = interrupt is press_ctrl_c, {}

    def watched(one):
        def until(token):
            seen.setdefault(one.id, []).append(token)

        return dataclasses.replace(one, until=until) if one.id in range(0, 10, 2) else one

    def start():
        seen.clear()
        requests = [watched(one) for one in REQUESTS]
        return serve((one for one in requests) if is_signal else requests)

    files = [continuous_batching.__file__, request_source.__file__]
    files += [signals.__file__, __file__] * is_signal
    list(start())  # Compile first: the lines of a program run only while it is traced.
    lines, random, count = lines_run(start(), files), np.random.default_rng(0), 0
    while count < (300 if is_signal else 100):
        completions = start()
        got, interrupts = finish_despite(interrupt, completions, lines, random)
        count += interrupts
        assert sorted(map(str, (c.id for c in got))) == sorted(str(one.id) for one in REQUESTS)
        for completion in (c for c in got if c.id in range(10)):
            expected = alone(completion.id)
            assert (completion.tokens, completion.status) == expected[:2]
            assert completion.logprobs.tolist() == expected.logprobs
            if is_signal and completion.id % 2 == 0:
                assert seen.get(completion.id, []) == expected.tokens
        owned_pages(TIGHT, completions._state.cache)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextlib.contextmanager
def stops_within_a_second():
    """Presses Ctrl-C after 0.3 s. The time is this process's, since the machine may be busy."""
    pressed = []

    def press():
        pressed.append(time.process_time())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (timer := threading.Timer(0.3, press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
    jnp.zeros(1).block_until_ready()  # Nothing runs on behind the caller's back.
    assert time.process_time() - pressed[0] < 1


@pytest.mark.thorough
def test_a_source_that_blocks_can_be_interrupted():
    inbox, got = queue.Queue(), []
    completions = serve(itertools.chain([OPENER], iter(inbox.get, "end")))
    list(serve([OPENER]))
    with stops_within_a_second():
        got.extend(completions)
    for item in Request([1], 9, id="late"), "end":
        inbox.put(item)
    got.extend(completions)
    assert [(c.id, c.tokens) for c in got] == [("opener", []), ("late", decode(TOY, [1], 9))]


@pytest.mark.thorough
def test_a_generator_that_an_interrupt_has_ended_is_reported():
    def source():
        yield from (OPENER, Request([1], 9, id="read"))
        raise KeyboardInterrupt

    completions, got = serve(source()), []
    with pytest.raises(KeyboardInterrupt):
        got.extend(completions)
    with pytest.raises(
        RuntimeError, match="inside the generator of requests, which ended it after 2"
    ):
        got.extend(completions)
    assert [(c.id, c.tokens) for c in got] == [("opener", []), ("read", decode(TOY, [1], 9))]


@record
class Slow(Bigram):
    """A pass takes some milliseconds."""

    max_block = 1

    def forward(self, cache, block):
        delay = jax.lax.fori_loop(0, 500_000, lambda _, x: jnp.sin(x), block.start[0] + 1.0)
        return specjax.Output(self.table[block.tokens] + delay), cache


@pytest.mark.parametrize(("prompt", "budget"), [(1, 4000), (4000, 1)], ids=["decode", "prefill"])
@pytest.mark.parametrize("many", [False, True], ids=["generate", "generate_many"])
def test_a_long_generation_stops_within_a_second(prompt, budget, many):
    target = Slow(counting().table)

    def run(prompt, budget):
        if not many:
            return specjax.generate(target, None, [prompt], max_new_tokens=budget, capacity=4096)
        options = {"capacity": 4096, "rows": 1, "poll_every": 4096}
        return list(specjax.generate_many(target, None, [Request(prompt, budget)], **options))

    run([1], 2)
    jnp.zeros(1)
    with stops_within_a_second():
        run([1] * prompt, budget)


def test_scoring_stops_within_a_second():
    target = Slow(counting().table)
    specjax.score(target, [[0, j, 1, 1] for j in range(2)])
    jnp.zeros(1)
    with stops_within_a_second():
        specjax.score(target, [[i, j, *[1] * 100] for i in range(6) for j in range(6)])


@pytest.mark.long
@pytest.mark.thorough
def test_where_the_slices_end_changes_no_token(monkeypatch):
    monkeypatch.setattr(generate, "time_slices", lambda: itertools.repeat(1))
    prompts = [[1] * 30, [2] * 19, [3] * 27]  # more than the pool holds at once
    result = specjax.generate(TIGHT, FOLLOWER, prompts, max_new_tokens=12, capacity=CAPACITY)
    assert result.tokens.tolist() == [decode(TOY, prompt, 12) for prompt in prompts]
