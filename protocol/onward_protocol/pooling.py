"""Models that answer a text with one vector instead of with tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class NamedPrompt:
    """What a model expects before each text of some kind, such as "query: "."""

    name: str
    text: str


@dataclass(frozen=True, slots=True)
class TextRules:
    """How a model's authors prepared its texts."""

    lower_case: bool = False
    prompts: tuple[NamedPrompt, ...] = ()
    default_prompt: str = ""
    skips_prompt: bool = False
    """Whether a prompt's tokens are left out of the pool. The text after it is the second text."""


@dataclass(frozen=True, slots=True)
class Pooling:
    """Each sequence is read whole, in one logits-only step. Its one row is its vector."""

    size: int
    scores_pairs: bool = False
    """A cross-encoder reads a query with a document, and its vector is their one score."""
    text: TextRules = TextRules()
