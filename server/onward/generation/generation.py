"""What a request asks the model to generate, and the parts in which its answer comes."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.engine.ticket import Caller
from onward.generation.logprobs import PromptLogprobs
from onward.inputs.images.picture import Picture
from onward.inputs.images.processors import Cut
from onward.structured.form import OutputSpec
from onward.structured.repeats import Sets
from onward_protocol.arrays import I32Matrix
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.multimodal import Media
from onward_protocol.requests import Submit
from onward_protocol.sampling import NO_LOGPROBS, SamplerSettings

MOST_OPEN_BYTES_WITH_MEDIA = 128 << 20
"""Each job takes a copy of its media, so past this a request's other jobs wait."""


class PlacedImage(NamedTuple):
    picture: Picture
    cut: Cut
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

    @property
    def media_bytes(self) -> int:
        """In each of its jobs."""
        rows = sum(m.embeddings.nbytes for m in self.media if m.embeddings is not None)
        return rows + sum(image.cut.nbytes for image in self.images)

    def job(
        self,
        more: list[int],
        first_row: int,
        sampling: SamplerSettings,
        rules: LogitsProcessors | None = None,
    ) -> Submit:
        """For the prompt with `more` tokens after it."""
        token_ids, offsets = np.array(self.token_ids + more, np.int32), self.position_offsets
        return Submit(
            token_ids, first_row, sampling, rules, media=self.media, position_offsets=offsets
        )


def digest(content: NDArray[Any]) -> str:
    state = hashlib.sha256(f"{content.dtype}{content.shape}".encode())
    state.update(content.data)
    return state.hexdigest()


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a choice's tokens become its text."""

    stops: Sequence[str] = ()
    min_tokens: int = 0
    """Stop strings are sought only in the text that follows this many tokens."""
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    markers: frozenset[int] = frozenset()
    """Tokens that a parser of the text needs, and that are kept even if special."""
    calls: OutputSpec | None = None
    """The answer's form, if it may hold calls. Stop strings are not sought in them."""
    num_logprobs: int = NO_LOGPROBS
    """Alternatives to each token of the text."""
    num_prompt_logprobs: int = NO_LOGPROBS
    """Alternatives to each token in `Delta.prompt_logprobs`."""
    sets: Sets | None = None


@dataclass(frozen=True, slots=True)
class Generation:
    prompt: Prompt
    sampling: SamplerSettings
    rules: LogitsProcessors | None
    text: TextOptions


@dataclass(frozen=True, slots=True)
class BeamSearch:
    width: int
    length_penalty: float


@dataclass(frozen=True, slots=True)
class Plan:
    """Choice `i` answers generation `i // n`."""

    generations: list[Generation]
    n: int
    caller: Caller
    beams: BeamSearch | None = None


class ScoredToken(NamedTuple):
    token: bytes
    offset: int
    """Where it starts in the choice's text, in characters."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: list[tuple[bytes, float]]


class Delta(NamedTuple):
    """The next part of a choice. Its last part, and no other, has a finish reason."""

    choice: int
    text: str
    token_ids: list[int]
    """Those generated since the last part. Their text may come later."""
    scores: Collection[ScoredToken]
    finish_reason: str | None
    generated_tokens: int
    """In the whole choice so far."""
    prompt_logprobs: PromptLogprobs | None = None
    """In the last part, if they were asked for."""


@dataclass(slots=True)
class Usage:
    """A prompt counts once, however many choices answer it."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
