"""What every API shares: how it is declared, how its reply is streamed, and how it fails."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from pydantic_core import to_json

from onward.endpoints.reply_schemas import ResponseSchema
from onward.endpoints.schema import JSON, Json, QueuedRequest
from onward.engine.budget import Reservation
from onward.engine.request import Usage
from onward.errors import (
    ContextError,
    DeadlineError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from onward.generation.served_model import ServedModel
from onward_protocol.errors import OnwardError

EVENTS = "text/event-stream"
DONE = b"data: [DONE]\n\n"
_CHUNK_BYTES = 128 << 10
_KINDS: list[tuple[type[OnwardError], int, str | None]] = [
    (UnknownModelError, 404, "model_not_found"),
    (ContextError, 400, "context_length_exceeded"),
    (RequestError, 400, None),
    (DeadlineError, 408, "deadline_exceeded"),
    (OverloadedError, 429, "queue_full"),
    (UnavailableError, 503, None),
    (OnwardError, 500, None),
]


class Reply(Protocol):
    """To a request that has passed its checks, and has yet to run."""

    @property
    def usage(self) -> Usage:
        """It grows as the model runs."""

    @property
    def media_type(self) -> str: ...

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        """The body. Reading it runs the request, once.

        A failure before the first chunk can still have a status of its own.
        """


Body = TypeVar("Body", bound=QueuedRequest)
Prepared = TypeVar("Prepared", bound=Reply)


@dataclass(frozen=True)
class Endpoint(Generic[Body, Prepared]):
    """HTTP, batch files and `LLM` all reach an API through this."""

    path: str
    body: type[Body]
    prepare: Callable[[ServedModel, Body, str], Coroutine[Any, Any, Prepared]]
    """For a tenant. It makes every check that needs the model, but does not run it."""
    summary: str
    reply: type[ResponseSchema]
    other_reply: str | None = None
    """A media type."""
    body_type: str = JSON


class Failure(NamedTuple):
    """An error as OpenAI's API reports it."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        param = error.param if isinstance(error, RequestError) else None
        for kind, status, code in _KINDS:
            if isinstance(error, kind):
                return cls(status, str(error), code, param)
        return cls(500, "internal error; the server's log has the cause")

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


async def json_chunks(describe: Callable[[], Awaitable[Json]]) -> AsyncGenerator[bytes]:
    """Of the fields that `describe` gives. A large body is never whole in memory."""
    chunk = bytearray()
    for piece in _pieces(await describe()):
        chunk += piece
        while len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk[:_CHUNK_BYTES])
            del chunk[:_CHUNK_BYTES]
            await asyncio.sleep(0)  # Other streams get a turn.
    yield bytes(chunk)


def _pieces(value: object) -> Iterator[bytes]:
    """An iterator becomes an array, and is read only as far as it is written."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, dict) and _is_lazy(value):
        for index, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", to_json(name))
            yield from _pieces(item)
        yield b"}"
    else:
        yield to_json(value)


def _is_lazy(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_is_lazy, value.values()))
    return hasattr(value, "__next__")
