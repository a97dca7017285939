"""Decodes a prompt's images just before it runs, and bounds the memory that all of them take."""

import asyncio
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import numpy as np

from onward.errors import OverloadedError
from onward.generation import PlacedImage, Prompt, digest
from onward_protocol.requests import Media

MAX_HELD_BYTES = 1 << 30
"""Of resized pixels. A request keeps them until it ends, since recovery sends them again."""
MAX_WAITING_BYTES = 512 << 20
"""Of the files that wait to be decoded."""
_LEAST_WAITING_BYTES = 1 << 20
_THREADS = ThreadPoolExecutor(2)
"""Each can hold an image at its full size."""


class PixelBudget:
    def __init__(self, *, may_refuse: bool) -> None:
        self._most_waiting = MAX_WAITING_BYTES if may_refuse else math.inf
        self._held = self._waiting = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def decoded(self, prompt: Prompt) -> AsyncIterator[Prompt]:
        """The prompt with its media. Requests wait for room in the order of their arrival."""
        size = sum(image.cut.nbytes for image in prompt.images)
        await self._take(size, sum(len(image.picture.content) for image in prompt.images))
        try:
            loop, media = asyncio.get_running_loop(), list[Media]()
            for image in prompt.images:
                media += await loop.run_in_executor(_THREADS, to_media, image)
            yield prompt._replace(media=tuple(media))
        finally:
            self._held -= size
            self._freed.set()

    async def _take(self, size: int, file_bytes: int) -> None:
        if self._waiting >= self._most_waiting:
            raise OverloadedError("too many images are waiting to be decoded", 5)
        self._waiting += (charge := max(file_bytes, _LEAST_WAITING_BYTES))
        try:
            async with self._turn:
                while self._held and self._held + size > MAX_HELD_BYTES:
                    self._freed.clear()
                    await self._freed.wait()
                self._held += size
        finally:
            self._waiting -= charge


def to_media(image: PlacedImage) -> list[Media]:
    picture, cut, offsets = image
    inputs = map(np.asarray, cut.apply(picture.decode()))
    return [
        Media(offset, math.prod(cut.grid), digest(pixels), pixels=pixels)
        for offset, pixels in zip(offsets, inputs, strict=True)
    ]
