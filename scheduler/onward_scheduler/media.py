"""The images and ready embeddings of a prompt, and the share of them that a step carries."""

import functools
import itertools
from array import array
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from onward_protocol.arrays import F32Matrix
from onward_protocol.embedding import InputEmbeddings
from onward_protocol.multimodal import ImageItem, Media
from onward_protocol.requests import Submit
from onward_scheduler.prefix_cache import Tokens

_MIN_IMAGE_BYTES = 128 << 10
"""Charged for any image, since each also takes room in the message's header."""
_serial = itertools.count(1)


@functools.lru_cache(maxsize=1 << 16)
def _content_key(cache_scope: str, digest: str) -> int:
    """Unlike any token, and never reused: forgetting one costs only a cache miss."""
    return -next(_serial)


class PromptMedia:
    def __init__(self, request: Submit) -> None:
        self._items = [(m, _content_key(request.cache_scope, m.digest)) for m in request.media]
        self._ends = [media.offset + media.length for media in request.media]

    def within(self, start: int, stop: int) -> Iterator[tuple[Media, int]]:
        """Each item that has a token in this range, with its key."""
        later = range(bisect_right(self._ends, start), len(self._items))
        items = map(self._items.__getitem__, later)
        return itertools.takewhile(lambda item: item[0].offset < stop, items)

    def splits_image(self, position: int) -> bool:
        return any(media.pixels is not None for media, _ in self.within(position, position))

    def overlay(self, tokens: Tokens, start: int) -> Tokens:
        """For the prefix cache: the tokens from `start` on, with keys in place of placeholders."""
        keys, stop = array("q", tokens), start + len(tokens)
        for media, key in self.within(start, stop):
            first, end = max(media.offset, start), min(media.offset + media.length, stop)
            keys[first - start : end - start] = array("q", [key]) * (end - first)
        return keys


class StepMedia:
    """The worker keeps no image for sure, so each chunk brings all those that it touches."""

    def __init__(self) -> None:
        self.images: list[ImageItem] = []
        self._indices: list[int] = []
        self._rows: list[F32Matrix] = []

    def add(
        self,
        prompt: PromptMedia,
        sequence: int,
        first_token: int,
        chunk: range,
        room: int,
        max_images: float,
    ) -> tuple[int, int]:
        """Returns where the chunk must stop to stay near `room` bytes, and the bytes taken."""
        taken = 0
        for media, key in prompt.within(chunk.start, chunk.stop):
            first, end = max(media.offset, chunk.start), media.offset + media.length
            if (taken >= room or len(self.images) >= max_images) and first > chunk.start:
                return first, taken
            if media.pixels is not None:
                self.images.append(
                    ImageItem(key, media.pixels, sequence, media.offset, media.length)
                )
                taken += max(media.pixels.nbytes, _MIN_IMAGE_BYTES)
            elif (rows := media.embeddings) is not None:
                count = min(end, chunk.stop) - first
                fitting = min(count, max((room - taken) // rows[0].nbytes, 1))
                index = first_token + first - chunk.start
                self._indices += range(index, index + fitting)
                self._rows.append(rows[first - media.offset :][:fitting])
                taken += self._rows[-1].nbytes
                if fitting < count:
                    return first + fitting, max(taken, room)
        return chunk.stop, taken

    def input_embeddings(self) -> InputEmbeddings | None:
        if not self._rows:
            return None
        return InputEmbeddings(np.array(self._indices, np.int32), np.concatenate(self._rows))
