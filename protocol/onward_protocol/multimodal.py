"""Images in a prompt, and the share of them that a step carries."""

from dataclasses import dataclass

import numpy as np

from onward_protocol.arrays import I32, F32Matrix, I32Matrix, U8Image
from onward_protocol.embedding import check_rows
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import (
    BatchGroup,
    BatchShape,
    WorkerInfo,
    check_limit,
    check_range,
)

MAX_IMAGE_BYTES = 40 << 20
"""Of one encoder input. With the rest of its batch, it must fit in a frame."""


@dataclass(frozen=True, slots=True)
class Media:
    """One encoder input, or ready embeddings, in place of `length` tokens of a prompt."""

    offset: int
    length: int
    digest: str
    """SHA-256 of its shape and content, which stands for it in caches."""
    pixels: U8Image | None = None
    embeddings: F32Matrix | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.pixels, self.embeddings) if array is not None)


@dataclass(frozen=True, slots=True)
class ImageItem:
    key: int
    """Equal keys mean equal pixels, which the worker then need not encode again."""
    pixels: U8Image
    sequence: int
    offset: int
    """The position of its first token. The step may hold only some of them."""
    length: int


@dataclass(frozen=True, slots=True)
class Multimodal(BatchGroup):
    images: tuple[ImageItem, ...]

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        for item in self.images:
            _check_pixels(item.pixels, limits)
            if not 0 <= item.sequence < batch.num_sequences:
                raise ProtocolError(f"an image names sequence {item.sequence}, which is not there")
            start = batch.cached_lens.item(item.sequence)
            stop = start + batch.query_lens.item(item.sequence)
            if item.offset < 0 or max(item.offset, start) >= min(item.offset + item.length, stop):
                raise ProtocolError("an image has none of its tokens in this step")


def check_position_offsets(offsets: I32Matrix, positions: I32, limits: WorkerInfo) -> None:
    if offsets.shape != (len(positions), 3):
        raise ProtocolError("position_offsets needs three columns, and a row for each token")
    rotary = positions[:, None] + offsets
    check_range("a rotary position", rotary, len(positions), 0, limits.max_model_len - 1)


def check_prompt_media(
    items: tuple[Media, ...], offsets: I32Matrix | None, length: int, limits: WorkerInfo
) -> None:
    end = 0
    for media in items:
        if not end <= media.offset < media.offset + media.length <= length:
            raise ProtocolError("media must lie within the prompt, in order")
        end = media.offset + media.length
        if media.pixels is not None and end < length:
            _check_pixels(media.pixels, limits)
        elif media.pixels is None and media.embeddings is not None:
            check_rows(media.embeddings, media.length, limits)
        else:
            raise ProtocolError("media are embeddings, or an image that some text follows")
    if offsets is not None:
        check_position_offsets(offsets, np.arange(len(offsets), dtype=np.int32), limits)
        if not len(offsets) or offsets[-1].max() > 0:
            raise ProtocolError("position_offsets must end with a row that is not positive")


def _check_pixels(pixels: U8Image, limits: WorkerInfo) -> None:
    if not limits.takes_images:
        raise ProtocolError("this model takes no images")
    if pixels.shape[2] != 3 or not pixels.size:
        raise ProtocolError(f"an image has the shape {pixels.shape}, not (height, width, 3)")
    check_limit("bytes in an image", pixels.nbytes, MAX_IMAGE_BYTES)
