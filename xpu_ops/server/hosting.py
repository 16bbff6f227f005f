"""Runs the app under Uvicorn, on a socket that already listens."""

import gc
import socket
import sys
from collections.abc import Sequence

import uvicorn

from .app import make_app
from .orders import Served

_GRACE = 5  # seconds for the last responses to leave
# The engine's thread needs the interpreter many times in a step of 3 ms, and by default waits up to 5 ms for it.
_SWITCH_INTERVAL = 2e-4


class Host(uvicorn.Server):
    """It ends on SIGINT or SIGTERM, or when `should_exit` is set."""

    def __init__(self, served: Served, key: str | None = None, origins: Sequence[str] = (), logs: bool = True) -> None:
        app, level = make_app(served, key, origins), "info" if logs else "warning"
        options = uvicorn.Config(app, ws="none", lifespan="off", log_level=level, timeout_graceful_shutdown=_GRACE)
        super().__init__(options)
        self._service = served.service

    def serve_on(self, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.freeze()  # a full collection of torch's and transformers' objects would stall every stream
        try:
            self.run([listener])
        finally:
            gc.unfreeze()
            sys.setswitchinterval(interval)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn waits for the responses that have begun, so those are ended first."""
        self._service.close()
        await super().shutdown(sockets)
