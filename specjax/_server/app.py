"""HTTP: the routes, the API key, the limit on a body, events, and clients that leave."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from specjax._server.errors import ApiError
from specjax._server.fields import Body, ChatBody, TextBody
from specjax._server.service import Service

MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 60  # Half a body would otherwise hold up a shutdown for ever.
_log = logging.getLogger(__name__)


def create_app(service: Service, api_key: str | None) -> ASGIApp:
    served = service.served
    model = {"id": served.name, "object": "model", "created": int(time.time())}
    model |= {"owned_by": "specjax", "max_model_len": served.context}

    async def health(request: Request) -> Response:
        if not service.engine.is_alive:
            raise ApiError("the model has stopped; the server's log has the cause", status=503)
        return _json({"status": "ok", **service.engine.load})

    async def list_models(request: Request) -> Response:
        _authorize(request, api_key)
        return _json({"object": "list", "data": [model]})

    async def get_model(request: Request) -> Response:
        _authorize(request, api_key)
        if request.path_params["name"] != served.name:
            raise ApiError(f"this server has {served.name}", "model", 404, "model_not_found")
        return _json(model)

    routes = [
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/v1/completions", _Endpoint(service, api_key, TextBody), methods=["POST"]),
        Route("/v1/chat/completions", _Endpoint(service, api_key, ChatBody), methods=["POST"]),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers)


class _Endpoint:
    """Answers while it listens for the client to leave, be it streaming, waiting or queued."""

    def __init__(self, service: Service, api_key: str | None, kind: type[Body]) -> None:
        self._service, self._api_key, self._kind = service, api_key, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _authorize(request := Request(scope, receive), self._api_key)
        try:
            body = self._kind.parse(await asyncio.wait_for(_read_body(request), _BODY_SECONDS))
        except ClientDisconnect:
            return
        except TimeoutError:
            raise ApiError(f"the body took over {_BODY_SECONDS} s to arrive", status=408) from None
        answering = asyncio.ensure_future(self._answer(body, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # After the body, that is all that can come.
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answering

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._service.answer(body)) as replies:
            await anext(replies)  # Whatever refuses the request comes before any header.
            if not body.stream:
                await _json(await anext(replies))(scope, receive, send)
                return
            # The second header keeps nginx from holding the events back.
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            response = StreamingResponse(_events(replies), 200, headers, "text/event-stream")
            await response.stream_response(send)


async def _events(replies: AsyncIterator[Any]) -> AsyncIterator[str]:
    try:
        async for reply in replies:
            yield f"data: {_dump(reply)}\n\n"
    except ApiError as error:
        yield f"data: {_dump(error.body)}\n\n"
    yield "data: [DONE]\n\n"


def _authorize(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = secrets.compare_digest(given.encode("latin-1"), api_key.encode())
    if not (scheme.lower() == "bearer" and matches):
        raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")


async def _read_body(request: Request) -> bytes:
    # Any web page may send the other types to loopback, and the browser would not ask first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type must be application/json", status=415)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(f"the body is past the limit of {MAX_BODY_BYTES:,} bytes", status=413)
    return bytes(data)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("the server failed; its log has the cause", status=500)
    _log.info("refused with %d", error.status)  # not why: the message may quote the prompt
    return _json(error.body, error.status, {"Retry-After": "1"} if error.status == 503 else None)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_dump(value), status, headers, "application/json")


def _dump(value: Any) -> str:
    # ASCII, since some clients split events at Unicode's other line breaks.
    return json.dumps(value, separators=(",", ":"))
