"""Responses in OpenAI's shapes, and work that ends when its client goes away."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from onward.bodies.failure import Failure
from onward.bodies.reply import DONE
from onward.errors import OverloadedError
from onward_protocol.errors import OnwardError

_CLIENT_LEFT = Failure(499, "the client closed the connection")
"""Only logs and metrics see it. The number is nginx's."""

Result = TypeVar("Result")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    failure, headers = Failure.of(error), None
    match error:
        case HTTPException():
            failure, headers = Failure(error.status_code, error.detail), error.headers
        case ClientDisconnect():
            failure = _CLIENT_LEFT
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


async def start_stream(
    request: Request,
    chunks: AsyncGenerator[bytes],
    media_type: str,
    *,
    skip_empty: bool = False,
    last_words: Callable[[Failure], bytes] | None = None,
) -> Response:
    """Waits for the first chunk, since until then a failure can have its own status.

    A later failure is told in `last_words`, or else by cutting the connection.
    """

    async def first_chunk() -> bytes:
        while not (chunk := await anext(chunks)) and skip_empty:
            pass
        return chunk

    first = await while_connected(request.receive, first_chunk())
    return _Stream(first, chunks, media_type, last_words)


async def start_events(
    request: Request, events: AsyncGenerator[bytes], *, skip_empty: bool = False
) -> Response:
    def last_words(failure: Failure) -> bytes:
        return b"data: %b\n\n%b" % (to_json(failure.body()), DONE)

    return await start_stream(
        request, events, "text/event-stream", skip_empty=skip_empty, last_words=last_words
    )


class _Stream(StreamingResponse):
    """Closes its generator the moment that the client leaves."""

    def __init__(
        self,
        first: bytes,
        rest: AsyncGenerator[bytes],
        media_type: str,
        last_words: Callable[[Failure], bytes] | None,
    ) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(rest, headers=headers, media_type=media_type)
        self._first, self._rest, self._last_words = first, rest, last_words

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["state"]["record"]
        try:
            async with aclosing(self._rest):
                await while_connected(receive, self._write(send, record.send_body))
        except ClientDisconnect:
            record.status = _CLIENT_LEFT.status
        except OnwardError as error:
            failure = Failure.of(error)
            record.status = failure.status
            if self._last_words:  # Otherwise uvicorn cuts the unfinished response.
                await send({"type": "http.response.body", "body": self._last_words(failure)})

    async def _write(self, send: Send, send_body: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for chunk in self._rest:
            await send_body({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
