"""Responses in OpenAI's shapes, and work that ends when its client goes away."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from onward.bodies.failure import Failure
from onward.bodies.reply import DONE, EVENTS, Stream
from onward.bodies.schema import JSON
from onward.errors import OverloadedError
from onward_protocol.errors import OnwardError

_CLIENT_LEFT = Failure(499, "the client closed the connection")
"""Only logs and metrics see it. The number is nginx's."""

Result = TypeVar("Result")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, JSON)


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


class StreamResponse(StreamingResponse):
    """Closes its generator the moment that the client leaves.

    A failure is told in a last event, or else by cutting the connection.
    """

    def __init__(self, first: bytes, rest: Stream) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(rest.chunks, headers=headers, media_type=rest.media_type)
        self._first, self._rest = first, rest.chunks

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
            if self.media_type == EVENTS:  # Otherwise uvicorn cuts the unfinished response.
                last = b"data: %b\n\n%b" % (to_json(failure.body()), DONE)
                await send({"type": "http.response.body", "body": last})

    async def _write(self, send: Send, send_body: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for chunk in self._rest:
            await send_body({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
