"""Makes room in a prompt for a chat's images, from their headers alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onward.errors import RequestError
from onward.generation.generation import PlacedImage, Prompt
from onward.inputs.images.picture import Picture
from onward.inputs.images.processors import Cut, ImageProcessor
from onward.inputs.images.sources import Sources
from onward.inputs.tokenizer import Tokenizer
from onward.offload import offload
from onward_protocol.arrays import I32Matrix
from onward_protocol.errors import OnwardError

MAX_IMAGES = 64
MAX_PIXELS_IN_ALL = 512 << 20


class ImageLink(NamedTuple):
    url: str
    low_detail: bool


Planned = tuple[Picture, Cut]


class ImageReader:
    def __init__(self, cutter: ImageProcessor, tokenizer: Tokenizer, sources: Sources) -> None:
        self._cutter, self._sources = cutter, sources
        self._token = tokenizer.piece(cutter.image_token_id)
        if self._token not in tokenizer.chat_template.added_tokens:
            raise OnwardError(f"the tokenizer has no image token with id {cutter.image_token_id}")

    async def read(self, links: Sequence[ImageLink]) -> list[Planned]:
        if len(links) > MAX_IMAGES:
            message = f"the request has {len(links)} images; the limit is {MAX_IMAGES}"
            raise RequestError(message, "messages")
        files = await self._sources.read([link.url for link in links])

        def plan(index: int) -> Planned:
            picture, low_detail = Picture(index, files[index]), links[index].low_detail
            return picture, self._cutter.cut(picture.size, self._token, low_detail=low_detail)

        # A few kilobytes can hold thousands of chunks, so no header is read on the event loop.
        size = sum(map(len, files))
        images = await offload(size, lambda: list(map(plan, range(len(files)))), inline=False)
        if (pixels := sum(math.prod(picture.size) for picture, _ in images)) > MAX_PIXELS_IN_ALL:
            message = (
                f"the images have {pixels:,} pixels in all; the limit is {MAX_PIXELS_IN_ALL:,}"
            )
            raise RequestError(message, "messages")
        return images

    def spell_out(self, text: str, images: list[Planned]) -> str:
        """The template has written one token for each image. A user's text cannot spell it."""
        first, *others = text.split(self._token)
        _check_count(len(others), len(images))
        pairs = zip(images, others, strict=True)
        return first + "".join(cut.text + other for (_, cut), other in pairs)

    def place(self, prompt: Prompt, images: list[Planned]) -> Prompt:
        """Repeats the token that stands for each encoder input, for all that input's rows."""
        short, token = prompt.token_ids, self._cutter.image_token_id
        marks = [at for at, other in enumerate(short) if other == token]
        _check_count(len(marks), sum(cut.inputs for _, cut in images))
        token_ids, placed, done, following = [], [], 0, iter(marks)
        for picture, cut in images:
            offsets = []
            for _ in range(cut.inputs):
                token_ids += short[done : (at := next(following))]
                offsets.append(len(token_ids))
                token_ids += [token] * math.prod(cut.grid)
                done = at + 1
            placed.append(PlacedImage(picture, cut, offsets))
        if done == len(short):
            raise RequestError("the chat template ends the prompt with an image", "messages")
        turns = _position_offsets(placed) if self._cutter.has_grid_positions else None
        size = sum(picture.nbytes for picture, _ in images)
        return Prompt(token_ids + short[done:], prompt.text, tuple(placed), (), turns, size)


def _check_count(written: int, wanted: int) -> None:
    if written != wanted:
        message = f"the chat template wrote {written} image tokens, and the images need {wanted}"
        raise RequestError(message, "messages")


def _position_offsets(images: list[PlacedImage]) -> I32Matrix:
    """An image's tokens count time, row and column from its start. Text goes on from the last."""
    parts, done, lag = [], 0, 0
    for _, cut, [offset] in images:
        index = np.arange(math.prod(cut.grid))
        places = np.stack([np.zeros_like(index), *np.divmod(index, cut.grid[0])], axis=1)
        parts += [np.full((offset - done, 3), -lag), places - index[:, None] - lag]
        done, lag = offset + len(index), lag + len(index) - max(cut.grid)
    return np.concatenate([*parts, np.full((1, 3), -lag)], dtype=np.int32)
