"""Responses in OpenAI's shapes, and work that ends when its client goes away."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from fastapi import Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from onward.endpoints.base import Failure
from onward.endpoints.schema import JSON
from onward.errors import OverloadedError

_CLIENT_LEFT = Failure(499, "the client closed the connection")
"""Only logs and metrics see it. The number is nginx's."""

Result = TypeVar("Result")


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
