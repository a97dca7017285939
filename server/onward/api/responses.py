"""Responses in OpenAI's shapes, and work that ends when its client goes away."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from onward.errors import (
    DeadlineError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from onward_protocol.errors import OnwardError

Result = TypeVar("Result")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    status, message, code, headers = 500, str(error), None, None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case RequestError() | ClientDisconnect():
            status = 400
        case DeadlineError():
            status, code = 408, "deadline_exceeded"
        case OverloadedError():
            status, code = 429, "queue_full"
            headers = {"retry-after": str(error.retry_seconds)}
        case UnavailableError():
            status = 503
        case _ if not isinstance(error, OnwardError):
            message = "internal error; the server's log has the cause"
    kind = "invalid_request_error" if status < 500 else "server_error"
    param = error.param if isinstance(error, RequestError) else None
    details = {"message": message, "type": kind, "param": param, "code": code}
    return json_response({"error": details}, status, headers)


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


class Stream(StreamingResponse):
    """Closes its generator the moment that the client leaves."""

    def __init__(self, chunks: AsyncGenerator[bytes], media_type: str) -> None:
        super().__init__(chunks, headers={"cache-control": "no-cache"}, media_type=media_type)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Once the status is sent, an error can only cut the connection, which uvicorn does.
        with suppress(ClientDisconnect, OnwardError):
            async with aclosing(self._chunks):
                await while_connected(receive, self.stream_response(send))
