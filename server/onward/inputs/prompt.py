"""A prompt as the model reads it: its tokens, and any images or embeddings among them."""

import hashlib
from typing import Any, NamedTuple

from numpy.typing import NDArray

from onward.inputs.images.picture import Picture
from onward.inputs.images.processors import ImageLayout
from onward_protocol.arrays import I32Matrix
from onward_protocol.multimodal import Media


class PlacedImage(NamedTuple):
    picture: Picture
    layout: ImageLayout
    offsets: list[int]
    """Of the first token of each encoder input."""


class Prompt(NamedTuple):
    token_ids: list[int]
    text: str | None = None
    images: tuple[PlacedImage, ...] = ()
    media: tuple[Media, ...] = ()
    """Ready embeddings, or the images once they have been decoded."""
    position_offsets: I32Matrix | None = None
    source_bytes: int = 0
    """What its files or embeddings take, before any image is decoded."""
    media_bytes: int = 0
    """What its embeddings or pixels take in each of its sequences."""


def digest(content: NDArray[Any]) -> str:
    state = hashlib.sha256(f"{content.dtype}{content.shape}".encode())
    state.update(content.data)
    return state.hexdigest()
