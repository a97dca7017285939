"""What a generation gives out. Each API, and `LLM`, writes these events in a shape of its own."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onward.generation.logprobs import PromptLogprobs, ScoredToken

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    index: int
    """Among the calls of its choice."""
    id: str
    name: str


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    arguments: str
    """The next stretch of a JSON text."""


@dataclass(slots=True)
class ChoiceFinish:
    reason: FinishReason
    prompt_logprobs: PromptLogprobs | None = None


ContentEvent = TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta


class ChoiceUpdate(NamedTuple):
    """All that is new in one choice."""

    choice: int
    content: list[ContentEvent]
    """Reasoning, text and then each call: in that order, each at most once, and none empty."""
    finish: ChoiceFinish | None
    """In a choice's last update, and in no other."""
    token_ids: list[int]
    """Their text may be held back for a later update."""
    logprobs: Collection[ScoredToken]
    completion_tokens: int
    """In the whole choice so far."""
