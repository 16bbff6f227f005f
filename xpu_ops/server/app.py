"""The routes, and what a request must pass before the engine sees it."""

import asyncio
import functools
import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .chats import ChatWriter
from .completions import CompletionWriter
from .errors import RequestError
from .exchange import Courier
from .orders import Served
from .responses import ResponseWriter
from .transport import Reply, Writer, error_response, refusal_of

MAX_BODY_BYTES = 3 << 20
MAX_QUEUE = 128  # answers that wait for a slot
_LARGE_BODY = 128 << 10  # bytes. Such requests take turns at the tokenizer, on threads that no small one needs.
_BODY_SECONDS = 60
_WRITERS: dict[str, Callable[[Served, bytes], Writer]] = {
    "/v1/chat/completions": ChatWriter,
    "/v1/completions": CompletionWriter,
    "/v1/responses": ResponseWriter,
}


def make_app(served: Served, key: str | None, origins: Sequence[str]) -> FastAPI:
    app, desk = FastAPI(openapi_url=None, redirect_slashes=False), _Desk(served)
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "xpu_ops"}
    card["max_model_len"] = served.service.context
    for path, writer in _WRITERS.items():
        app.add_api_route(path, desk.route(writer), methods=["POST"])

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not served.service.is_healthy:
            raise HTTPException(503, "the device or the engine has failed: restart the server")
        return {"status": "ok"}

    @app.options("/v1/models")
    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name.removesuffix("@main") != served.name:
            raise HTTPException(404, f"this server has only {served.name!r}")
        return card

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return error_response(RequestError(None, error.detail, error.status_code))

    app.add_middleware(_Gate, key=key)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        )
    return app


class _Gate:
    """Checks the key, and gives each response the id of its request."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key and key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        number = (headers.get("x-request-id") or secrets.token_hex(16)).encode("latin-1")

        async def numbering(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", number)]
            await send(message)

        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        is_open = not self._key or scope["path"] == "/health"
        if is_open or (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key or b"")):
            return await self._app(scope, receive, numbering)
        refusal = RequestError(None, "expected the server's key, as Authorization: Bearer KEY", 401, "invalid_api_key")
        await error_response(refusal)(scope, receive, numbering)


class _Desk:
    """Takes requests in, up to a number, and prepares their jobs off the event loop."""

    def __init__(self, served: Served) -> None:
        self._served, self._open, self._most = served, 0, served.service.slots + MAX_QUEUE
        self._small, self._large = ThreadPoolExecutor(4), ThreadPoolExecutor(2)

    @functools.cached_property
    def _courier(self) -> Courier:
        return Courier()

    def route(self, make: Callable[[Served, bytes], Writer]) -> Callable[[Request], Any]:
        async def answer(request: Request) -> Response:
            self._open += 1
            try:
                return Reply(await self._start(make, request), self._close)
            except BaseException as error:
                self._close()
                if not isinstance(error, Exception):
                    raise
                return error_response(refusal_of(error))

        return answer

    def _close(self) -> None:
        self._open -= 1

    async def _start(self, make: Callable[[Served, bytes], Writer], request: Request) -> Writer:
        self._check_room(self._open)
        # Any web page may post a form to any address, with no leave from CORS.
        if "origin" in request.headers and "json" not in request.headers.get("content-type", "").partition(";")[0]:
            raise RequestError(None, "expected Content-Type: application/json from a browser", 415)
        try:
            body = await asyncio.wait_for(_body_of(request), _BODY_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise RequestError(None, f"expected the whole body within {_BODY_SECONDS} seconds", 408) from None
        threads = self._large if len(body) > _LARGE_BODY else self._small
        writer = await asyncio.get_running_loop().run_in_executor(threads, make, self._served, body)
        self._check_room(len(self._served.service) + len(writer.exchange.orders))
        writer.exchange.start(self._courier)
        return writer

    def _check_room(self, count: int) -> None:
        if count > self._most:
            raise RequestError(None, f"the queue of {MAX_QUEUE} is full: try again later", 503, "queue_full")


async def _body_of(request: Request) -> bytes:
    too_large = RequestError(None, f"expected a body of at most {MAX_BODY_BYTES} bytes", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
