"""Keeps one large request from stalling every stream on the event loop."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_INLINE_SIZE = 8192
"""Less work takes a few milliseconds at most, and a thread would only add to that."""
_HUGE_SIZE = 1 << 20
_VALUE_SIZE = 16
"""A value of JSON takes about as long as this many characters."""
_ONE_AT_A_TIME = ThreadPoolExecutor(1)
"""For huge work, which would otherwise multiply its memory and take every thread."""

Result = TypeVar("Result")


async def offload(size: int, work: Callable[[], Result], *, inline: bool = True) -> Result:
    """`size` counts what the work goes through: characters, bytes or tokens."""
    if inline and size < _INLINE_SIZE:
        return work()
    threads = _ONE_AT_A_TIME if size >= _HUGE_SIZE else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)


def size_of(data: object) -> int:
    """For `offload`. It stops where more would change nothing, and so never takes long."""
    size = 0
    for value in values_in(data):
        size += _VALUE_SIZE + (len(value) if isinstance(value, str) else 0)
        if size >= _HUGE_SIZE:
            break
    return size


def values_in(data: object) -> Iterator[object]:
    """Those of JSON at every depth, and its keys."""
    pending: list[Iterable[object]] = [[data]]
    while pending:
        for value in pending.pop():
            yield value
            if isinstance(value, dict):
                pending += [value, value.values()]
            elif isinstance(value, list):
                pending.append(value)
