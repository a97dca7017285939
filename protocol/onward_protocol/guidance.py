"""Rules that make a sample depend on the tokens before it: penalties, biases and grammars."""

from dataclasses import dataclass, field

import numpy as np

from onward_protocol.arrays import F32, I32, U8

MAX_GRAMMAR_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Rules:
    prompt_length: int
    """Later tokens count as generated, even those that come back as a resubmitted prompt."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Unlike the other two, it also counts the prompt's tokens."""
    bias_tokens: I32 = field(default_factory=lambda: np.empty(0, np.int32))
    biases: F32 = field(default_factory=lambda: np.empty(0, np.float32))
    min_tokens: int = 0
    stop_tokens: I32 = field(default_factory=lambda: np.empty(0, np.int32))
    """Allowed only after `min_tokens`, and where the grammar is complete."""
    grammar: U8 | None = None
    """In llguidance's format, as UTF-8."""
    prompt_is_text: bool = True
    """False if its tokens only hold the places of embeddings, and so count for no penalty."""

    @property
    def nbytes(self) -> int:
        arrays = (self.bias_tokens, self.biases, self.stop_tokens, self.grammar)
        return sum(array.nbytes for array in arrays if array is not None)


@dataclass(frozen=True, slots=True)
class GuideStart:
    """A sequence with rules that is new to its slot, where the worker then keeps them."""

    sequence: int
    rules: Rules
    prefix_ids: I32
    """Its cached tokens."""


@dataclass(frozen=True, slots=True)
class Guidance:
    sequences: I32
    """Those of the batch that have rules, in order."""
    starts: tuple[GuideStart, ...] = ()
