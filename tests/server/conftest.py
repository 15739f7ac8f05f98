"""One server for all these tests, in a thread, on a loopback port that the system chooses."""

import threading
import warnings
from typing import Any, NamedTuple

import openai
import pytest
from support.server_clients import CONTEXT, FLAGS, KEY, connect, write_served_model

import specjax
from specjax import models, text
from specjax._cli import _arguments, _cache, _serve


class Running(NamedTuple):
    service: Any
    port: int


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_served_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(model, tmp_path_factory):
    arguments = _arguments.parser().parse_args(["serve", "--model", str(model), *FLAGS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(_cache, "keep_compiled_programs", lambda: None)
        service = _serve.start_service(arguments)
    with _serve.bind(arguments.host, 0) as listener:
        listener.listen()
        http = _serve.new_server(service, KEY)
        running = Running(service, listener.getsockname()[1])
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        yield running
        http.should_exit = True
        thread.join()
    service.engine.close()


@pytest.fixture
def client(server) -> openai.OpenAI:
    with connect(server.port) as client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "^deprecated$")  # its word for /v1/completions
        yield client


@pytest.fixture(scope="session")
def tokenizer(model):
    return text.Tokenizer(model)


@pytest.fixture(scope="session")
def plain(model):
    """Plain decoding of one prompt, with a dense cache and no server."""
    target = models.from_pretrained(model)

    def plain(prompt, budget, key=None, **sampling):
        options = {"sampling": specjax.Sampling(**sampling), "key": key, "logprobs": 2}
        options |= {"max_new_tokens": budget, "capacity": CONTEXT}
        return specjax.generate(target, None, [prompt], **options)

    return plain
