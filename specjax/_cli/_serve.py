"""`specjax serve`: an OpenAI-compatible endpoint."""

import argparse
import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn

from specjax._checkpoint.config.sampling import read_sampling
from specjax._checkpoint.files import Checkpoint
from specjax._cli import _inputs, _terminal
from specjax.text import Tokenizer

if TYPE_CHECKING:
    from specjax._server.service import Service

# The engine's thread takes the GIL several times a round, and would wait 5 ms for it each time
# that another thread is busy with a large schema.
_SWITCH_SECONDS = 0.0002
_UNREAD_SECONDS = 60.0  # A client that stops reading would otherwise hold up a shutdown for ever.


def run(arguments: argparse.Namespace) -> None:
    _inputs.check_drafter_name(arguments.drafter)
    api_key = os.environ.get("SPECJAX_API_KEY") if arguments.api_key is None else arguments.api_key
    if api_key == "":
        raise ValueError("the API key is empty")
    with bind(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            _terminal.note(
                f"specjax: warning: with no --api-key, whoever can reach {host} can use the model"
            )
        service = start_service(arguments)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("specjax").setLevel(logging.INFO)
        sys.setswitchinterval(_SWITCH_SECONDS)
        server = new_server(service, api_key)
        # uvicorn takes over, and calls this again once the requests have finished.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        _terminal.note(f"Serving {service.served.name} at http://{address}:{port}/v1")
        server.run([listener])
    service.engine.close()


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a port in use is reported at once, and no client waits."""
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sys.platform == "linux":  # Connections inherit it.
                milliseconds = int(1000 * _UNREAD_SECONDS)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    return listener


def start_service(arguments: argparse.Namespace) -> "Service":
    """Loads the model, and compiles what requests will run."""
    checkpoint = Checkpoint(arguments.model, arguments.revision)
    # Where the checkpoint does not ask for sampling, the default is OpenAI's.
    tokenizer, sampling = Tokenizer(checkpoint), {"temperature": 1.0} | read_sampling(checkpoint)

    from specjax._cli import _streaming
    from specjax._server.engine import Engine
    from specjax._server.fields import MAX_TOP_LOGPROBS
    from specjax._server.plan import Served
    from specjax._server.service import Service
    from specjax._server.warm_up import warm_up

    model = _streaming.load(arguments, arguments.pages, contexts=min(arguments.rows, 2))
    name = arguments.served_model_name or arguments.model
    source = arguments.model, arguments.revision
    served = Served(name, *source, model.target, tokenizer, model.context, sampling)
    options = {"rows": arguments.rows, "poll_every": arguments.poll_every}
    options["logprobs"] = min(MAX_TOP_LOGPROBS, model.target.vocab_size)
    engine = Engine(lambda requests: model.stream(requests, **options))
    service = Service(served, engine, arguments.max_requests)
    _terminal.progress("Compiling...")
    asyncio.run(warm_up(service))
    return service


def new_server(service: "Service", api_key: str | None) -> uvicorn.Server:
    from specjax._server.app import create_app

    app = create_app(service, api_key)
    options: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
    return _Server(uvicorn.Config(app, lifespan="off", ws="none", **options))


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        # From Python 3.12 on, even uvicorn's forced exit waits for the open connections.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
