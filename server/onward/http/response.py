"""Writes replies: as fast as the client reads, within the budget, and only while it listens."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from onward.endpoints.base import DONE, EVENTS, Failure
from onward.endpoints.schema import JSON
from onward.engine.budget import Reservation
from onward.engine.request import Caller, Usage
from onward.errors import OverloadedError
from onward.http.server import Connection
from onward_protocol.errors import OnwardError

_CLIENT_LEFT = Failure(499, "the client closed the connection")
"""Only logs and metrics see it. The number is nginx's."""
COMMENT_SECONDS = 5
"""Of silence in a stream of events, before a comment tells proxies that it is alive."""
_COMMENT = b": keep-alive\n\n"
_SHORT_TIMEOUT_SECONDS = 10
"""With such a timeout, a stream's status waits for its first event, so that it can be a 408."""
_SIZED_BYTES = 1 << 20
"""A reply that ends within this many is sent whole, with a Content-Length."""
_PROMPT_TOKEN_BYTES = 40

Result = TypeVar("Result")


@dataclass
class RequestContext:
    """What the layers that handle one request tell each other: `request.state.context`."""

    send_body: Send
    """The HTTP server's own. A stream uses it to skip the layers that only look at headers."""
    status: int = 500
    """That of the response, or of a failure after the response began."""
    usage: Usage = field(default_factory=Usage)
    body_bytes: int = 0


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, JSON)


def failure_of(error: Exception) -> Failure:
    match error:
        case HTTPException():
            return Failure(error.status_code, error.detail)
        case ClientDisconnect():
            return _CLIENT_LEFT
    return Failure.of(error)


def error_response(error: Exception) -> Response:
    failure, headers = failure_of(error), None
    match error:
        case HTTPException():
            headers = error.headers
        case OverloadedError():
            headers = {"retry-after": str(error.retry_seconds)}
    return json_response(failure.body(), failure.status, headers)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Cancels the work, and raises ClientDisconnect, if the client leaves first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watcher = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


class ReplyResponse(Response):
    """Closes its chunks' generator the moment that the client leaves.

    Once the status has gone, a failure is told in a last event, or else by a connection reset.
    """

    def __init__(
        self,
        chunks: Callable[[Reservation], AsyncGenerator[bytes]],
        media_type: str,
        caller: Caller,
    ) -> None:
        self._open_chunks, self._media_type, self._caller = chunks, media_type, caller
        self._has_started, self.background = False, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._context: RequestContext = scope["state"]["context"]
        self._connection: Connection = scope["state"]["connection"]
        self._send, self._last_sent = send, time.monotonic()
        self._reservation = Reservation(scope["app"].state.reply_budget, self._caller.tenant)
        with self._reservation:
            try:
                async with aclosing(self._open_chunks(self._reservation)) as chunks:
                    await while_connected(receive, self._write(chunks))
            except (OnwardError, ClientDisconnect) as error:
                if not self._has_started:
                    raise
                await self._fail(failure_of(error))

    async def _fail(self, failure: Failure) -> None:
        self._context.status = failure.status
        if self._media_type == EVENTS:
            last = b"data: %b\n\n%b" % (to_json(failure.body()), DONE)
            await self._send({"type": "http.response.body", "body": last})
        else:
            self._connection.reset()

    async def _write(self, chunks: AsyncIterator[bytes]) -> None:
        timeout = self._caller.timeout
        if self._media_type != EVENTS:
            await self._write_body(chunks)
        elif timeout is not None and timeout <= _SHORT_TIMEOUT_SECONDS:
            await self._write_events(chunks, least_bytes=1)
        else:
            comments = asyncio.create_task(self._comment())
            try:
                await self._write_events(chunks, least_bytes=0)
            finally:
                comments.cancel()
        await self._send({"type": "http.response.body"})

    async def _write_body(self, chunks: AsyncIterator[bytes]) -> None:
        opening, is_whole = await self._gather(chunks, _SIZED_BYTES)
        await self._start({"content-length": str(len(opening))} if is_whole else {})
        await self._put(opening)
        del opening
        async for chunk in chunks:
            await self._put(chunk)

    async def _write_events(self, chunks: AsyncIterator[bytes], least_bytes: int) -> None:
        opening, _ = await self._gather(chunks, least_bytes)
        await self._start_events()
        await self._put(opening)
        async for chunk in chunks:
            await self._put(chunk)

    async def _gather(self, chunks: AsyncIterator[bytes], least_bytes: int) -> tuple[bytes, bool]:
        """The body's start, and whether that is all of it. The wait for room counts as time."""
        opening, size = [], 0
        async with self._caller.in_time():
            async for chunk in chunks:
                opening.append(chunk)
                if (size := size + len(chunk)) >= least_bytes:
                    return b"".join(opening), False
        return b"".join(opening), True

    async def _comment(self) -> None:
        while True:
            await asyncio.sleep(self._last_sent + COMMENT_SECONDS - time.monotonic())
            if time.monotonic() - self._last_sent >= COMMENT_SECONDS:
                self._last_sent = time.monotonic()
                if not self._connection.flow.write_paused:
                    await self._start_events()
                    await self._send_more(_COMMENT)

    async def _start_events(self) -> None:
        if not self._has_started:
            await self._start({"cache-control": "no-cache"})

    async def _start(self, headers: dict[str, str]) -> None:
        self._has_started = True
        if "content-length" not in headers:
            headers["x-accel-buffering"] = "no"
        charset = "; charset=utf-8" if self._media_type == EVENTS else ""
        headers["content-type"] = self._media_type + charset
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _put(self, chunk: bytes) -> None:
        """The next chunk is not made until the socket has taken this one."""
        await self._send_more(chunk)
        if (flow := self._connection.flow).write_paused:
            # The transport holds a copy, and the request is kept for as long as its reply.
            size = 2 * len(chunk) + self._context.body_bytes
            size += _PROMPT_TOKEN_BYTES * self._context.usage.prompt_tokens
            with self._reservation.stalled(size, self._connection.reset):
                await flow.drain()
        self._last_sent = time.monotonic()

    async def _send_more(self, chunk: bytes) -> None:
        message = {"type": "http.response.body", "body": chunk, "more_body": True}
        await self._context.send_body(message)
