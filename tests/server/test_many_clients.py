import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from support.server_clients import CONTEXT, MAX_REQUESTS, receive, send, wait_until

import specjax
from specjax._cli._decoder import compilations
from specjax._engine.continuous_batching import Completions
from specjax.constraints import _llguidance

pytestmark = pytest.mark.long

LONG = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True}
IDLE = {"running": 0, "waiting": 0}


def schema(value):
    return {"type": "json_schema", "json_schema": {"schema": value}}


@pytest.fixture
def held(server, monkeypatch):
    """The jobs that are submitted. The engine stops at their first tokens, until `go` is set."""
    engine, jobs, go = server.service.engine, [], threading.Event()
    submit = engine.submit

    def holding(new):
        for job in new:
            job.notify = lambda notify=job.notify: (notify(), go.wait())
        jobs.extend(new)
        submit(new)

    wait_until(lambda: engine.load == IDLE)
    monkeypatch.setattr(engine, "submit", holding)
    yield jobs, go
    go.set()


def test_each_gets_its_text_alone_and_nothing_compiles_or_is_lost(server):
    random, bodies = np.random.default_rng(0), []
    for i in range(24):
        prompt = [3] * random.integers(1, 250) + random.integers(2, 258, 9).tolist()
        bodies.append({"prompt": prompt, "max_tokens": int(random.integers(1, 90)), "seed": i})
        if i % 4 == 0:
            bodies[-1]["response_format"] = schema({"type": "string", "maxLength": i})

    def text_of(body):
        status, reply = receive(send(server.port, "/v1/completions", body))
        assert status == 200, reply
        return reply["choices"][0]["text"]

    with compilations() as compiled, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text_of, bodies)) == [*map(text_of, bodies)]
    assert not compiled
    # This needs every page of the pool.
    _, reply = receive(send(server.port, "/v1/completions", LONG | {"prompt": [4] * 400}))
    assert reply["usage"]["total_tokens"] == CONTEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows_and_its_place_in_the_queue(server, held, stream):
    jobs, go = held
    connection = send(server.port, "/v1/completions", LONG | {"n": 5, "stream": stream})
    wait_until(lambda: any(job.latest for job in jobs))
    connection.close()
    wait_until(lambda: all(job.cancelled for job in jobs))
    go.set()
    wait_until(lambda: server.service.engine.load == IDLE)
    assert [job.latest and job.latest.status for job in jobs[3:]] == [None, None]
    assert {job.latest.status for job in jobs if job.latest} == {specjax.Status.CANCELLED}


def test_a_full_queue_gets_a_503_at_once(server, client, held):
    jobs, go = held
    first = send(server.port, "/v1/completions", {"prompt": "a", "n": MAX_REQUESTS})
    wait_until(lambda: jobs)
    with pytest.raises(openai.InternalServerError, match="queue is full") as refusal:
        client.completions.create(model="tiny", prompt="a")
    assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (503, "1")
    go.set()
    assert len(receive(first)[1]["choices"]) == MAX_REQUESTS


def test_a_slow_schema_holds_up_no_other_request(server, monkeypatch):
    began, go, real = threading.Event(), threading.Event(), _llguidance._new_parser

    def slow(*arguments):
        if not began.is_set():
            began.set()
            assert go.wait(60)
        return real(*arguments)

    def ask(value):
        body = {"prompt": "a", "response_format": schema({"const": value})}
        return send(server.port, "/v1/completions", body)

    monkeypatch.setattr(_llguidance, "_new_parser", slow)
    waiting = ask("slow")
    assert began.wait(60)
    assert receive(ask("quick"))[1]["choices"][0]["text"] == '"quick"'
    go.set()
    assert receive(waiting)[1]["choices"][0]["text"] == '"slow"'


def test_a_failure_of_the_batch_is_a_500_and_the_server_goes_on(client, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(Completions, "_decode", fail)
        client.completions.create(model="tiny", prompt="a", temperature=0)
    assert client.completions.create(model="tiny", prompt="a").usage.completion_tokens
