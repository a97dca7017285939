"""Runs the HTTP server over a model, until a signal comes or no replica can start."""

import asyncio
import gc
import logging
import socket
from contextlib import AbstractAsyncContextManager
from types import FrameType

import uvicorn

from onward.generation.startup import Running
from onward.http.app import create_app
from onward.http.auth import Access, AuthMiddleware
from onward.http.connection import IDLE_SECONDS, Connection
from onward.http.request_log import RequestLog

_GRACE_SECONDS = 3
_IDLE_MARGIN_SECONDS = 20
_DRAIN_POLL_SECONDS = 0.05

_log = logging.getLogger("onward")


async def serve(
    listener: socket.socket,
    starting: AbstractAsyncContextManager[Running],
    access: Access,
    drain_seconds: float,
) -> None:
    """Returns after a signal. Raises OnwardError if the model cannot be served."""
    async with starting as running:
        server = _HttpServer(running, access, drain_seconds)
        gc.freeze()  # Or else each full collection would walk every imported module.
        # A step allocates a few objects for each open stream, and frees them all soon after. At the
        # default threshold of 700, collecting in between takes a tenth of the process's time.
        # Older generations follow soon, or the cycles that long requests leave would pile up.
        gc.set_threshold(20_000, 1, 1)
        announcement = asyncio.create_task(_announce(running, listener))
        await server.serve([listener])
        announcement.cancel()
        if not running.task.cancelled():
            running.task.result()


class _HttpServer(uvicorn.Server):
    def __init__(self, running: Running, access: Access, drain_seconds: float) -> None:
        config = uvicorn.Config(
            RequestLog(AuthMiddleware(create_app(running.model), access), running.model.metrics),
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            headers=[("keep-alive", f"timeout={IDLE_SECONDS - _IDLE_MARGIN_SECONDS}")],
        )
        super().__init__(config)
        self._running, self._drain_seconds = running, drain_seconds
        self._loop, self._grace = asyncio.get_running_loop(), float(_GRACE_SECONDS)
        self._draining: asyncio.Task[None] | None = None
        running.task.add_done_callback(lambda _: setattr(self, "should_exit", True))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._on_signal)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own deadline would cancel the handlers, and log a traceback for each.
        self._loop.call_later(self._grace, self._drop_stalled_clients)
        await super().shutdown(sockets)

    def _on_signal(self) -> None:
        if self._draining is None:
            self._running.model.engine.drain()
            self._draining = asyncio.create_task(self._drain())
        else:
            self._grace = 0.1  # Enough to tell clients that are reading.
            self._loop.call_later(2 * self._grace, self._drop_stalled_clients)
            self._running.task.cancel()

    async def _drain(self) -> None:
        """The port stays open meanwhile, so that probes and late clients hear why."""
        deadline, requests = self._loop.time() + self._drain_seconds, self.server_state.tasks
        if requests:
            _log.info("draining %d requests; a second signal stops at once", len(requests))
        while requests and self._loop.time() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._running.task.cancel()

    def _drop_stalled_clients(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _announce(running: Running, listener: socket.socket) -> None:
    model = running.model
    await model.engine.ready.wait()
    host, port, *_ = listener.getsockname()
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    context = model.engine.limits().context
    _log.info("serving %s at %s/v1 with a context of %d tokens", model.name, url, context)
