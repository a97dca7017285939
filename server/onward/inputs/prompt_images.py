"""Makes room in a prompt for a chat's images, from their headers alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onward.errors import RequestError
from onward.inputs.images.picture import Picture
from onward.inputs.images.processors import ImageLayout, ImageProcessor
from onward.inputs.images.sources import Sources
from onward.inputs.prompt import PlacedImage, Prompt
from onward.inputs.tokenizer import Tokenizer
from onward.offload import offload
from onward_protocol.arrays import I32Matrix
from onward_protocol.errors import OnwardError

MAX_IMAGES = 64
MAX_PIXELS_IN_ALL = 512 << 20


class ImageLink(NamedTuple):
    url: str
    low_detail: bool


PlannedImage = tuple[Picture, ImageLayout]


class ImageReader:
    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer, sources: Sources) -> None:
        self._processor, self._sources = processor, sources
        self._token = tokenizer.piece(processor.image_token_id)
        if self._token not in tokenizer.chat_template.added_tokens:
            raise OnwardError(
                f"the tokenizer has no image token with id {processor.image_token_id}"
            )

    async def read(self, links: Sequence[ImageLink]) -> list[PlannedImage]:
        if len(links) > MAX_IMAGES:
            message = f"the request has {len(links)} images; the limit is {MAX_IMAGES}"
            raise RequestError(message, "messages")
        files = await self._sources.read([link.url for link in links])

        def plan(index: int) -> PlannedImage:
            picture, low_detail = Picture(index, files[index]), links[index].low_detail
            return picture, self._processor.lay_out(
                picture.size, self._token, low_detail=low_detail
            )

        # A few kilobytes can hold thousands of chunks, so no header is read on the event loop.
        size = sum(map(len, files))
        images = await offload(size, lambda: list(map(plan, range(len(files)))), inline=False)
        if (pixels := sum(math.prod(picture.size) for picture, _ in images)) > MAX_PIXELS_IN_ALL:
            message = (
                f"the images have {pixels:,} pixels in all; the limit is {MAX_PIXELS_IN_ALL:,}"
            )
            raise RequestError(message, "messages")
        return images

    def spell_out(self, text: str, images: list[PlannedImage]) -> str:
        """The template has written one token for each image. A user's text cannot spell it."""
        first, *others = text.split(self._token)
        _check_count(len(others), len(images))
        pairs = zip(images, others, strict=True)
        return first + "".join(layout.text + other for (_, layout), other in pairs)

    def place(self, prompt: Prompt, images: list[PlannedImage]) -> Prompt:
        """Repeats the token that stands for each encoder input, for all that input's rows."""
        short, token = prompt.token_ids, self._processor.image_token_id
        marks = [at for at, other in enumerate(short) if other == token]
        _check_count(len(marks), sum(layout.inputs for _, layout in images))
        token_ids, placed, done, following = [], [], 0, iter(marks)
        for picture, layout in images:
            offsets = []
            for _ in range(layout.inputs):
                token_ids += short[done : (at := next(following))]
                offsets.append(len(token_ids))
                token_ids += [token] * math.prod(layout.grid)
                done = at + 1
            placed.append(PlacedImage(picture, layout, offsets))
        if done == len(short):
            raise RequestError("the chat template ends the prompt with an image", "messages")
        positions = _position_offsets(placed) if self._processor.has_grid_positions else None
        return Prompt(
            token_ids + short[done:],
            prompt.text,
            tuple(placed),
            position_offsets=positions,
            source_bytes=sum(picture.nbytes for picture, _ in images),
            media_bytes=sum(layout.nbytes for _, layout in images),
        )


def _check_count(written: int, wanted: int) -> None:
    if written != wanted:
        message = f"the chat template wrote {written} image tokens, and the images need {wanted}"
        raise RequestError(message, "messages")


def _position_offsets(images: list[PlacedImage]) -> I32Matrix:
    """An image's tokens count time, row and column from its start. Text goes on from the last."""
    parts, done, lag = [], 0, 0
    for _, layout, [offset] in images:
        index = np.arange(math.prod(layout.grid))
        places = np.stack([np.zeros_like(index), *np.divmod(index, layout.grid[0])], axis=1)
        parts += [np.full((offset - done, 3), -lag), places - index[:, None] - lag]
        done, lag = offset + len(index), lag + len(index) - max(layout.grid)
    return np.concatenate([*parts, np.full((1, 3), -lag)], dtype=np.int32)
