"""What a model reads besides token ids: images, ready embeddings and recurrent states."""

from dataclasses import dataclass

from onward_protocol.arrays import I32, F32Matrix, U8Image

PADDING_STATE = 0
"""Serves made-up sequences, and never holds a real one's state."""
MAX_IMAGE_BYTES = 40 << 20
"""Of one encoder input. With the rest of its batch, it must fit in a frame."""


@dataclass(frozen=True, slots=True)
class StateCopy:
    sources: I32
    destinations: I32


@dataclass(frozen=True, slots=True)
class States:
    """Addresses the states that linear-attention layers keep instead of pages."""

    ids: I32
    """Per sequence. One with nothing cached starts afresh."""
    restores: StateCopy | None = None
    """Made before the step."""
    saves: StateCopy | None = None
    """Made after it."""


@dataclass(frozen=True, slots=True)
class InputEmbeddings:
    token_indices: I32
    """Into the step's tokens."""
    rows: F32Matrix
    """They replace those tokens' embeddings. For prediction layers, they are hidden states."""


@dataclass(frozen=True, slots=True)
class Embedding:
    inputs: InputEmbeddings | None = None
    states: States | None = None
    next_tokens: I32 | None = None
    """Per sequence: the token that follows its chunk, or -1 for the one that this step samples."""
    second_texts: I32 | None = None
    """Per sequence: the position at which the second text of a pair begins, or 0."""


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
class Multimodal:
    images: tuple[ImageItem, ...]
