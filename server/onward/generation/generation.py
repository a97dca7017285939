"""What a request asks the model to generate, and the parts in which its answer comes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onward.engine.request import Caller
from onward.generation.beams import BeamSearch
from onward.generation.logprobs import PromptLogprobs
from onward.inputs.prompt import Prompt
from onward.structured.chat_format import OutputSpec
from onward.structured.repeats import Sets
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.requests import Submit
from onward_protocol.sampling import NO_LOGPROBS, SamplerSettings


def submit_of(
    prompt: Prompt,
    more: list[int],
    first_row: int,
    sampling: SamplerSettings,
    rules: LogitsProcessors | None = None,
) -> Submit:
    """For the prompt with `more` tokens after it."""
    token_ids, offsets = np.array(prompt.token_ids + more, np.int32), prompt.position_offsets
    return Submit(
        token_ids, first_row, sampling, rules, media=prompt.media, position_offsets=offsets
    )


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
