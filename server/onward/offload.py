"""Keeps one large request from stalling every stream on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_INLINE_SIZE = 8192
"""Smaller jobs take a few milliseconds at most, and a thread would only add to that."""
_HUGE_SIZE = 1 << 20
_ONE_AT_A_TIME = ThreadPoolExecutor(1)
"""For huge jobs, which would otherwise multiply their memory and take every thread."""

Result = TypeVar("Result")


async def offload(size: int, work: Callable[[], Result], *, inline: bool = True) -> Result:
    """`size` counts what the work goes through: characters, bytes or tokens."""
    if inline and size < _INLINE_SIZE:
        return work()
    threads = _ONE_AT_A_TIME if size >= _HUGE_SIZE else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)
