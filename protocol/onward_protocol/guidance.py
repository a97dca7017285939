"""Logits processors (penalties, biases, grammars), whose state the worker keeps by slot."""

from dataclasses import dataclass, field

import numpy as np

from onward_protocol.arrays import (
    F32,
    I32,
    U8,
    Action,
    OnArrival,
    SequenceList,
)
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import (
    BatchGroup,
    BatchShape,
    RequestPart,
    RequestShape,
    WorkerInfo,
    check_limit,
    check_range,
    check_value,
)

MAX_GRAMMAR_BYTES = 4 << 20
_STRONGEST = 1000.0
"""Stronger penalties or biases could outweigh the masks of a grammar."""


@dataclass(frozen=True, slots=True)
class LogitsProcessors(RequestPart):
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
    allowed_tokens: I32 | None = None
    """If given, no other token is generated, not even a stop token."""

    @property
    def nbytes(self) -> int:
        arrays = (
            self.bias_tokens,
            self.biases,
            self.stop_tokens,
            self.grammar,
            self.allowed_tokens,
        )
        return sum(array.nbytes for array in arrays if array is not None)

    def check(self, request: RequestShape, limits: WorkerInfo) -> None:
        if request.logits_only:
            raise ProtocolError("logits processors need sampling")
        self.check_values(limits)

    def check_values(self, limits: WorkerInfo) -> None:
        for name in ("prompt_length", "min_tokens"):
            check_value(name, getattr(self, name), 0, limits.max_model_len)
        for name in ("presence_penalty", "frequency_penalty"):
            check_value(name, getattr(self, name), -_STRONGEST, _STRONGEST)
        check_value("repetition_penalty", self.repetition_penalty, 1 / _STRONGEST, _STRONGEST)
        check_range("biases", self.biases, len(self.bias_tokens), -_STRONGEST, _STRONGEST)
        for name, tokens in (("bias_tokens", self.bias_tokens), ("stop_tokens", self.stop_tokens)):
            check_range(name, tokens, min(len(tokens), limits.vocab_size), 0, limits.vocab_size - 1)
        if (allowed := self.allowed_tokens) is not None:
            check_value("the number of allowed_tokens", len(allowed), 1, limits.vocab_size)
            check_range("allowed_tokens", allowed, len(allowed), 0, limits.vocab_size - 1)
        if self.grammar is not None:
            check_limit("bytes in a grammar", len(self.grammar), MAX_GRAMMAR_BYTES)


@dataclass(frozen=True, slots=True)
class GuideStart:
    """A sequence that is new to its slot, where the worker then keeps its logits processors."""

    sequence: int
    logits_processors: LogitsProcessors
    prefix_ids: I32
    """Its cached tokens."""
    tenant: int = 0
    """Sequences with the same number share compiled grammars, and one budget for them."""


@dataclass(frozen=True, slots=True)
class Guidance(BatchGroup):
    sequences: SequenceList[I32]
    """Those of the batch that have logits processors."""
    starts: OnArrival[tuple[GuideStart, ...]] = ()
    vacated: Action[I32] = field(default_factory=lambda: np.empty(0, np.int32))
    """Slots whose sequences have left, so that the worker can free what it kept for them."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        sequences, guided = batch.num_sequences, self.sequences
        if batch.logits_only and (len(guided) or self.starts):
            raise ProtocolError("guidance needs a sampled batch")
        check_range("guidance.sequences", guided, min(len(guided), sequences), 0, sequences - 1)
        if np.count_nonzero(guided[1:] <= guided[:-1]) or not batch.query_lens[guided].all():
            raise ProtocolError("guidance.sequences must rise, and name no stopped sequence")
        for start in self.starts:
            if not 0 <= start.sequence < sequences:
                raise ProtocolError(f"guidance starts sequence {start.sequence}, of {sequences}")
            cached = batch.cached_lens.item(start.sequence)
            check_range("prefix_ids", start.prefix_ids, cached, 0, limits.vocab_size - 1)
            start.logits_processors.check_values(limits)
