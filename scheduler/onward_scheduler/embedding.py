"""The embedding group and the rotary offsets of a step, for the models that need them."""

import numpy as np

from onward_protocol.arrays import I32Matrix
from onward_protocol.control import WorkerInfo
from onward_protocol.embedding import Embedding, StateCopy, States
from onward_protocol.forward import SAMPLE, AttentionInput
from onward_scheduler.batch import Batch
from onward_scheduler.sequence import Sequence


def embedding_group(batch: Batch, limits: WorkerInfo) -> Embedding | None:
    sequences, inputs = batch.sequences, batch.media.input_embeddings()
    states = next_tokens = second_texts = None
    if limits.num_states:
        ids = np.array([sequence.state_id for sequence in sequences], np.int32)
        states = States(ids, _copy(batch.restores), _copy(batch.saves))
    if limits.needs_next_tokens:
        next_tokens = np.array([_next_token(sequence) for sequence in sequences], np.int32)
    if limits.pooling:
        second_texts = np.array([sequence.second_text for sequence in sequences], np.int32)
    parts = (inputs, states, next_tokens, second_texts)
    return None if all(part is None for part in parts) else Embedding(*parts)


def position_offsets(sequences: list[Sequence], attention: AttentionInput) -> I32Matrix | None:
    offsets, first = None, 0
    lengths = zip(attention.cached_lens.tolist(), attention.query_lens.tolist(), strict=True)
    for sequence, (start, count) in zip(sequences, lengths, strict=True):
        own = sequence.media and sequence.media.position_offsets(start, start + count)
        if own is not None:
            if offsets is None:
                offsets = np.zeros((attention.query_lens.sum(), 3), np.int32)
            offsets[first : first + count] = own
        first += count
    return offsets


def _next_token(sequence: Sequence) -> int:
    known = sequence.computed < len(sequence.tokens)
    return sequence.tokens[sequence.computed] if known else SAMPLE


def _copy(pairs: list[tuple[int, int]]) -> StateCopy | None:
    return StateCopy(*np.array(pairs, np.int32).T) if pairs else None
