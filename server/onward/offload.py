"""Keeps one large request from stalling every stream on the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

_INLINE_SIZE = 8192
"""Smaller jobs take a few milliseconds at most, and a thread would only add to that."""

Result = TypeVar("Result")


async def offload(size: int, work: Callable[[], Result]) -> Result:
    """`size` counts what the work goes through: characters, bytes or tokens."""
    return work() if size < _INLINE_SIZE else await asyncio.to_thread(work)
