"""What a model takes besides token ids and images: ready embeddings and recurrent states."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onward_protocol.arrays import (
    I32,
    Action,
    F32Matrix,
    OnArrival,
    Padding,
    PerSequence,
)
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import BatchGroup, BatchShape, WorkerInfo, check_range
from onward_protocol.sampling import SAMPLE

PADDING_STATE = 0
"""Serves dummy sequences, and never holds a real one's state."""


@dataclass(frozen=True, slots=True)
class StateCopy:
    sources: I32
    destinations: I32


@dataclass(frozen=True, slots=True)
class States:
    """Addresses the states that linear-attention layers keep instead of pages."""

    ids: Annotated[PerSequence[I32], Padding(PADDING_STATE)]
    """A sequence with nothing cached starts afresh."""
    restores: Action[StateCopy] | None = None
    """Made before the step."""
    saves: Action[StateCopy] | None = None
    """Made after it."""

    def check(self, sequences: int, last: int) -> None:
        check_range("states.ids", self.ids, sequences, 1, last)
        if len(np.unique(self.ids)) < sequences:
            raise ProtocolError("states.ids names one state twice")
        for copy in filter(None, (self.restores, self.saves)):
            for ids in (copy.sources, copy.destinations):
                check_range("a copied state", ids, min(len(copy.sources), sequences), 1, last)


@dataclass(frozen=True, slots=True)
class InputEmbeddings:
    token_indices: I32
    """Into the step's tokens."""
    rows: F32Matrix
    """They replace those tokens' embeddings. For MTP layers, they are hidden states."""


@dataclass(frozen=True, slots=True)
class EmbeddingInput(BatchGroup):
    inputs: OnArrival[InputEmbeddings] | None = None
    states: States | None = None
    next_tokens: PerSequence[I32] | None = None
    """The token that follows the chunk, or -1 for the one that this step samples."""
    second_texts: PerSequence[I32] | None = None
    """The position at which the second text of a pair begins, or 0."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        sequences, tokens = batch.num_sequences, batch.num_tokens
        if (inputs := self.inputs) is not None:
            count = min(len(inputs.token_indices), tokens)
            check_range("token_indices", inputs.token_indices, count, 0, tokens - 1)
            check_rows(inputs.rows, count, limits)
        if self.states is not None:
            self.states.check(sequences, limits.num_states - 1)
        if self.next_tokens is not None:
            check_range("next_tokens", self.next_tokens, sequences, SAMPLE, limits.vocab_size - 1)
        if self.second_texts is not None:
            check_range("second_texts", self.second_texts, sequences, 0, limits.max_model_len)


def check_rows(rows: F32Matrix, count: int, limits: WorkerInfo) -> None:
    if rows.shape != (shape := (count, limits.hidden_size)):
        raise ProtocolError(f"input embeddings have the shape {rows.shape}, not {shape}")
