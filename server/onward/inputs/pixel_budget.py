"""Decodes a request's images just before it runs, and bounds the memory that all media take."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from onward.engine.stream import MAX_OPEN_MEDIA_BYTES
from onward.errors import OverloadedError
from onward.inputs.prompt import PlacedImage, Prompt, digest
from onward_protocol.multimodal import Media

MAX_HELD_BYTES = 2 << 30
"""By running requests. Each keeps its media until it ends, since recovery sends them again."""
MAX_WAITING_BYTES = 1 << 30
"""By requests that wait for that room."""
_MIN_WAITING_BYTES = 1 << 20
_THREAD_COUNT = 2
_THREADS = ThreadPoolExecutor(_THREAD_COUNT)
"""Each can hold an image at its full size."""

Result = TypeVar("Result")


class _TenantPixels:
    """One tenant's. It lasts as long as a request has it."""

    def __init__(self) -> None:
        self.held = self.waiting = 0
        self.turn, self.threads = asyncio.Lock(), asyncio.Semaphore(_THREAD_COUNT)

    async def decode(self, work: Callable[[], Result]) -> Result:
        async with self.threads:  # Other tenants wait behind no more of its images than this.
            return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


class PixelBudget:
    def __init__(self, *, may_refuse: bool) -> None:
        self._max_waiting = MAX_WAITING_BYTES if may_refuse else math.inf
        self._held = self._waiting = 0
        self._accounts = WeakValueDictionary[str, _TenantPixels]()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def decoded(
        self, prompts: list[Prompt], sequences: int, tenant: str
    ) -> AsyncIterator[list[Prompt]]:
        """With their media, for this many sequences of each."""
        sources = sum(prompt.source_bytes for prompt in prompts)
        pixels = sum(image.layout.nbytes for prompt in prompts for image in prompt.images)
        copies = (sequences - 1) * sum(prompt.media_bytes for prompt in prompts)
        size = sources + pixels + min(copies, MAX_OPEN_MEDIA_BYTES)
        async with self.room(tenant, size, sources) as account:
            yield [await _decode(prompt, account) for prompt in prompts]

    @asynccontextmanager
    async def room(self, tenant: str, size: int, sources: int) -> AsyncIterator[_TenantPixels]:
        """A tenant's requests wait for it in the order of their arrival, holding `sources`."""
        account = self._accounts.setdefault(tenant, _TenantPixels())
        await self._take(account, size, max(sources, _MIN_WAITING_BYTES))
        try:
            yield account
        finally:
            account.held -= size
            self._held -= size
            self._freed.set()

    async def _take(self, account: _TenantPixels, size: int, meanwhile: int) -> None:
        if not _fits(meanwhile, account.waiting, self._max_waiting - self._waiting):
            raise OverloadedError("too many images and prompt_embeds are waiting", 5)
        account.waiting += meanwhile
        self._waiting += meanwhile
        try:
            async with account.turn:
                while self._held and not _fits(size, account.held, MAX_HELD_BYTES - self._held):
                    self._freed.clear()
                    await self._freed.wait()
                account.held += size
                self._held += size
        finally:
            account.waiting -= meanwhile
            self._waiting -= meanwhile


def _fits(size: int, own: int, free: float) -> bool:
    """Nothing can be taken back, so past its first request a tenant leaves as much as it has."""
    return free - size >= (own + size if own else 0)


async def _decode(prompt: Prompt, account: _TenantPixels) -> Prompt:
    media = prompt.media
    for image in prompt.images:
        media += tuple(await account.decode(partial(to_media, image)))
    return prompt._replace(media=media)


def to_media(image: PlacedImage) -> list[Media]:
    picture, layout, offsets = image
    inputs = map(np.asarray, layout.apply(picture.decode()))
    return [
        Media(offset, math.prod(layout.grid), digest(pixels), pixels=pixels)
        for offset, pixels in zip(offsets, inputs, strict=True)
    ]
