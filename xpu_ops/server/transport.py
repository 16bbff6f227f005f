"""Sends a response, whole or as server-sent events, and cancels its jobs as soon as the client leaves."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..engine.worker import Closed
from ..runtime.devices import is_out_of_memory
from .errors import RequestError
from .exchange import Exchange

_QUIET = 10  # seconds between comments in a stream, which keep a client from giving up during a long prompt or call
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_JSON = json.JSONEncoder(separators=(",", ":"))


class Writer(Protocol):
    """One API's form of a response."""

    exchange: Exchange
    streams: bool

    async def whole(self) -> dict[str, Any]: ...

    def events(self) -> AsyncIterator[dict[str, Any]]:
        """Those that have a `type` are sent under that name."""

    def failure(self, error: RequestError) -> dict[str, Any]:
        """The event that ends a stream early."""


def refusal_of(error: Exception, is_clients: bool = False) -> RequestError:
    """`is_clients` says that the request has set what has raised it."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, Closed):
        return RequestError(None, str(error), 503)
    if is_out_of_memory(error):
        return RequestError(None, "the device has no memory for this request now: try again, or shorten it", 503)
    if is_clients and isinstance(error, (TypeError, ValueError, IndexError)):
        return RequestError("generation_config", str(error))
    logging.getLogger("xpu_ops").error("a request has failed", exc_info=error)
    return RequestError(None, f"{type(error).__name__}: {error}", 500)


def error_response(error: RequestError) -> Response:
    return JSONResponse(error.body(), error.status, {"retry-after": "1"} if error.status == 503 else None)


class Reply(Response):
    def __init__(self, writer: Writer, done: Callable[[], object]) -> None:
        super().__init__()
        self._writer, self._done = writer, done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._writer.streams else self._whole(scope, receive, send)
        tasks = [asyncio.create_task(work), asyncio.create_task(_departure(receive))]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            self._writer.exchange.cancel()
            for task in tasks:
                task.cancel()
            self._done()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body, exchange = await self._writer.whole(), self._writer.exchange
            # `encode` is faster, and lets no other thread run.
            text = await exchange.aside(
                lambda: "".join(_JSON.iterencode(body)) if exchange.is_scored else _JSON.encode(body)
            )
            response = Response(text, media_type="application/json")
        except Exception as error:
            response = error_response(self._refusal(error))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, has_more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": has_more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_QUIET)
                await write(":\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        comments = asyncio.create_task(keep_alive())
        try:
            async for event in self._writer.events():
                await write(_frame(event))
        except Exception as error:
            await write(_frame(self._writer.failure(self._refusal(error))))
        finally:
            comments.cancel()
        await write("data: [DONE]\n\n", has_more=False)

    def _refusal(self, error: Exception) -> RequestError:
        exchange = self._writer.exchange
        return refusal_of(error, exchange.orders[0].job.settings != exchange.served.service.defaults.settings)


def _frame(event: dict[str, Any]) -> str:
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {_JSON.encode(event)}\n\n"


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
