"""A reply's body in pieces, so that a large one is never in memory as a whole."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import NamedTuple

from pydantic_core import to_json

from onward.endpoints.schema import JSON, Json
from onward.engine.budget import Reservation

EVENTS = "text/event-stream"
DONE = b"data: [DONE]\n\n"
_CHUNK_BYTES = 128 << 10


class Stream(NamedTuple):
    """A failure before its first chunk can still have a status of its own."""

    chunks: AsyncGenerator[bytes]
    media_type: str


def json_stream(
    size: int, describe: Callable[[], Awaitable[Json]], reservation: Reservation
) -> Stream:
    """Of the fields that `describe` gives, once there is room for the `size` that they hold."""
    return Stream(_chunks(size, describe, reservation), JSON)


async def _chunks(
    size: int, describe: Callable[[], Awaitable[Json]], reservation: Reservation
) -> AsyncGenerator[bytes]:
    await reservation.reserve(size)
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
