"""Runs uvicorn, adding a drain at shutdown and the limits that hold before any key is shown."""

import asyncio
import gc
import logging
import resource
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus
from types import FrameType
from typing import Any

import httptools
import uvicorn
from pydantic_core import to_json
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from onward.endpoints.base import Failure
from onward.generation.served_model import ServedModel
from onward.generation.startup import Running

_GRACE_SECONDS = 3
_IDLE_MARGIN_SECONDS = 20
_DRAIN_POLL_SECONDS = 0.05

REQUEST_TIMEOUT_SECONDS = 75
"""For a whole request to arrive."""
IDLE_SECONDS = 620
"""A pool should be the one to close an idle connection, and load balancers wait up to 600 s."""
MAX_HEADER_BYTES = 64 << 10
_RESERVED_FILES = 128
"""So that a replica can still be watched and replaced."""
_TLS_OPENING, _HTTP2_OPENING = b"\x16\x03", b"PRI * HTTP/2"
_SETTINGS, _GOAWAY, _HTTP_1_1_REQUIRED = 0x4, 0x7, 0xD
"""HTTP/2's numbers."""

_log = logging.getLogger("onward")


async def serve(
    listener: socket.socket,
    starting: AbstractAsyncContextManager[Running],
    create_app: Callable[[ServedModel], ASGIApp],
    drain_seconds: float,
) -> None:
    """Returns after a signal. Raises OnwardError if the model cannot be served."""
    async with starting as running:
        server = _HttpServer(create_app(running.model), running, drain_seconds)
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
    def __init__(self, app: ASGIApp, running: Running, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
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


def plain_path(path: str) -> str:
    """Without doubled or trailing slashes, which come of joining a base URL to a path."""
    return "/" + "/".join(filter(None, path.split("/")))


class Connection(HttpToolsProtocol):
    """One client's. Handlers find it as `request.state.connection`."""

    _deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0
    _awaits_continue = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._cycles = deque[RequestResponseCycle]()
        self._set_deadline()
        if len(self.connections) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_FILES:
            self._refuse(HTTPStatus.TOO_MANY_REQUESTS, "too many connections are open")

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        self._end_requests()
        super().connection_lost(exc)

    def reset(self) -> None:
        """Drops what is unsent. No client takes a reset for the end of a reply."""
        if not self.transport.is_closing():
            own = self.transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()
        self._end_requests()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._set_deadline()
        self._header_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self._refuse_unparsed(data, error)
        if self._header_bytes > MAX_HEADER_BYTES:
            message = f"the headers are larger than {MAX_HEADER_BYTES >> 10} KiB"
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self.parser.should_upgrade():
            return
        if not self.url.startswith(b"/") and not httptools.parse_url(self.url).path:
            self.url = b"/"
        super().on_headers_complete()
        self.scope["path"] = plain_path(self.scope["path"])
        self.scope["state"]["connection"] = self
        while self._cycles and self._cycles[0].response_complete:
            self._cycles.popleft()
        self._cycles.append(cycle := self.cycle)
        if self.scope["http_version"] == "1.0":
            _speak_http_1_0(cycle)
        # A client that is refused now sends no body, and its next request would be taken for one.
        self._awaits_continue = cycle.waiting_for_100_continue and cycle.keep_alive
        cycle.keep_alive &= not self._awaits_continue

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._awaits_continue and not self.cycle.response_started:
            self._awaits_continue, self.cycle.keep_alive = False, True
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._clear_deadline()
        if self.cycle.response_complete:
            self._unset_keepalive_if_required()
            idle = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
            self.timeout_keep_alive_task = idle

    def _parse(self, data: bytes) -> None:
        """The parser stops at an offer to upgrade, so the request is read again without it."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version().encode()
                if method in (b"CONNECT", b"PRI"):
                    raise httptools.HttpParserError(f"{method.decode()} is not served") from None
                fields = [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
                lines = [b"%b %b HTTP/%b" % (method, self.url, version), *fields, b""]
                data = b"\r\n".join([*lines, data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _end_requests(self) -> None:
        """Of pipelined requests, uvicorn would tell only the last."""
        while self._cycles:
            cycle = self._cycles.pop()
            cycle.disconnected = True
            cycle.message_event.set()

    def _set_deadline(self) -> None:
        """Unless one is set, or it is the client that waits for us."""
        if self._deadline is None and (self.cycle is None or self.cycle.response_complete):
            self._deadline = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self.transport.close)

    def _clear_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _refuse_unparsed(self, data: bytes, error: httptools.HttpParserError) -> None:
        if data.startswith(_HTTP2_OPENING):
            cause = "HTTP/2 is not served: use HTTP/1.1"
            goaway = struct.pack("!II", 0, _HTTP_1_1_REQUIRED) + cause.encode()
            self._close_with(_frame(_SETTINGS, b"") + _frame(_GOAWAY, goaway), cause)
        elif data.startswith(_TLS_OPENING):
            self._refuse(HTTPStatus.BAD_REQUEST, "this port has no TLS: use http://, not https://")
        elif isinstance(error, httptools.HttpParserCallbackError):
            self._refuse(HTTPStatus.BAD_REQUEST, "the request's URL is not valid")
        else:
            self._refuse(HTTPStatus.BAD_REQUEST, f"the request is not valid HTTP/1.1: {error}")

    def _refuse(self, status: HTTPStatus, cause: str) -> None:
        body = to_json(Failure(status, cause).body())
        head = f"HTTP/1.1 {status:d} {status.phrase}\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self._close_with(head.encode() + body, cause)

    def _close_with(self, reply: bytes, cause: str) -> None:
        if not self.transport.is_closing():
            _log.info("refused a connection: %s", cause)  # Many clients cannot show the reply.
            self.transport.write(reply)
            self.transport.close()


def _speak_http_1_0(cycle: RequestResponseCycle) -> None:
    """It has no `100 Continue` and no chunks: a body of unknown length ends with the connection."""
    send, cycle.chunked_encoding, cycle.waiting_for_100_continue = cycle.send, False, False

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unframed  # type: ignore[method-assign]


def _frame(kind: int, payload: bytes) -> bytes:
    """Of HTTP/2, for the whole connection."""
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, 0, 0) + payload
